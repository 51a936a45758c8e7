import evalplane as ep


class Number(ep.TaskData):
    value: int


class Numbers(ep.Taskset[Number]):
    def tasks(self):
        return [Number(value=value) for value in range(2)]

    def prompt(self, task):
        return f"[Say {task.value}]" + (" [missing]" if task.value else "")

    @ep.reward
    def said(self, trial):
        return float(trial.text == str(trial.task.value))
