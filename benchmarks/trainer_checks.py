"""The half of `benchmarks.trainers` that runs in the trainers' environment. It writes results.json."""

import asyncio
import base64
import importlib.util
import json
import os
import sys
import threading
import urllib.request
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

SERVER, TOKEN = os.environ["EVALPLANE_SERVER"], os.environ["EVALPLANE_TOKEN"]
ADAPTER = Path("evalplane_rewards.py").resolve()

Row = tuple[str, str, object, object]  # whose code, the check, what is expected and what came

SUMS = ((1, 2), (2, 2), (0, 0), (5, 6))
BODIES = {
    "right": "return x + y",
    "half right": "return x * y",
    "raises": "raise KeyError",
    "endless": "while True: pass",
}
SCORES = [1.0, 0.5, 0.0, 0.0]
LAYOUTS = {
    "standard input": (
        {"inputs": [f"{x} {y}\n" for x, y in SUMS], "outputs": [f"{x + y}\n" for x, y in SUMS]},
        "print(add(*map(int, input().split())))",
    ),
    "fn_name": (
        {"inputs": [f"{x}\n{y}" for x, y in SUMS], "outputs": [str(x + y) for x, y in SUMS], "fn_name": "add"},
        "",
    ),
    "assert_case": ({"assert_case": [f"assert add({x}, {y}) == {x + y}" for x, y in SUMS]}, ""),
}


def replies(ending: str) -> list[str]:
    return [f"Here it is:\n```python\ndef add(x, y):\n    {body}\n{ending}\n```" for body in BODIES.values()]


def verl_sandbox_client() -> Iterator[Row]:
    from verl.utils.reward_score import default_compute_score, sandbox_fusion

    url, places = f"{SERVER}/t/{TOKEN}/run_code", threading.Semaphore(64)
    for name, (truth, ending) in LAYOUTS.items():
        scored = [
            sandbox_fusion.compute_score(url, places, 1024, reply, json.dumps(truth), True, 1)
            for reply in replies(ending)
        ]
        yield "veRL's SandboxFusion client", f"{name}: {', '.join(BODIES)}", SCORES, [score for score, _ in scored]
        if ending:
            statuses = [details[0]["status"] for _, details in scored]
            wanted = ["success", "wrong_answer", "runtime_error", "timeout"]
            yield "veRL's SandboxFusion client", "the first test's status for each", wanted, statuses
    truth, ending = LAYOUTS["standard input"]
    score = default_compute_score(
        "taco", replies(ending)[1], json.dumps(truth), sandbox_fusion_url=url, memory_limit_mb=1024
    )
    yield "veRL's `default_compute_score`", "half right, with `sandbox_fusion_url`", 0.5, score


def verl_loader() -> Iterator[Row]:
    from omegaconf import OmegaConf
    from verl.trainer.ppo.reward import get_custom_reward_fn

    keywords = {"reward": "fraction", "limits": {"time": 0.2}, "labels": {"experiment": "verl"}}
    for function in ("compute_score", "compute_score_async"):
        chosen = {"path": str(ADAPTER), "name": function, "reward_kwargs": keywords}
        loaded = get_custom_reward_fn(OmegaConf.create({"reward": {"custom_reward_function": chosen}}))
        keys = set()
        for name, (truth, ending) in LAYOUTS.items():
            given = {"data_source": "taco", "ground_truth": json.dumps(truth), "extra_info": {"index": 1}}
            calls = [loaded(solution_str=reply, **given) for reply in replies(ending)]
            scored = [asyncio.run(call) if function.endswith("async") else call for call in calls]
            keys |= set(map(tuple, scored))
            yield "veRL's loader", f"`{function}`, {name}", SCORES, [result["score"] for result in scored]
        yield "veRL's loader", f"`{function}`: different sets of keys", 1, len(keys)


def sandbox_fusion_client() -> Iterator[Row]:
    from sandbox_fusion import RunCodeRequest, run_code, run_code_async

    def told(response) -> list[object]:
        result = response.run_result
        return [response.status.value, result.status.value, result.return_code, result.stdout]

    who, endpoint = "`sandbox-fusion`", f"{SERVER}/t/{TOKEN}"
    for code, wanted in {
        "print(input()[::-1], end='')": ["Success", "Finished", 0, "ba"],
        "exit(3)": ["Failed", "Finished", 3, ""],
        "while True: pass": ["Failed", "TimeLimitExceeded", None, ""],
    }.items():
        request = RunCodeRequest(code=code, language="python", stdin="ab", run_timeout=0.5)
        yield who, f"`run_code`: `{code}`", wanted, told(run_code(request, endpoint, max_attempts=1))
    files = {"in": base64.b64encode(b"data").decode()}
    request = RunCodeRequest(
        code="import os; os.rename('in', 'out')", language="python", files=files, fetch_files=["out"]
    )
    yield (
        who,
        "`run_code_async`: a file in and out",
        {"out": files["in"]},
        asyncio.run(run_code_async(request, endpoint)).files,
    )


def trl_trainer() -> Iterator[Row]:
    import torch
    from datasets import Dataset
    from tokenizers import Tokenizer, decoders, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, set_seed
    from trl import GRPOConfig, GRPOTrainer

    sys.path.append(str(ADAPTER.parent))
    from evalplane_rewards import TrlReward

    lines = {"def add(x, y): return x + y\n": 1.0, "def add(x, y): return x * y\n": 0.5, "def add(x, y): pass\n": 0.0}
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<end>", "#\n", *lines])}, unk_token="#\n"))
    words.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    for form, prompt in {"plain": "#\n", "conversational": [{"role": "user", "content": "#\n"}]}.items():
        set_seed(0)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=template
        )
        sizes = {"vocab_size": 5, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        before, seen = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone(), []

        class Watched(TrlReward):
            def __call__(self, completions, seen=seen, **columns):
                rewards = super().__call__(completions, **columns)
                seen += zip(
                    (
                        completion if isinstance(completion, str) else completion[0]["content"]
                        for completion in completions
                    ),
                    rewards,
                    strict=True,
                )
                return rewards

        config = GRPOConfig(
            output_dir="trl",
            max_steps=2,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=3,
            learning_rate=0.01,
            use_cpu=True,
            bf16=False,
            report_to=[],
            save_strategy="no",
        )
        rows = Dataset.from_list([{"prompt": prompt, "test_list": LAYOUTS["assert_case"][0]["assert_case"]}] * 4)
        reward = Watched(reward="fraction", labels={"experiment": "trl"})
        trainer = GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=rows, processing_class=tokenizer)
        who, steps = f"TRL's `GRPOTrainer`, {form}", trainer.train().global_step
        # The last definition is the one that counts.
        expected = [[0.0, *(lines[line] for line in text.splitlines(True) if line in lines)][-1] for text, _ in seen]
        yield who, "steps taken", 2, steps
        yield (
            who,
            "rewards that are right, of 32",
            32,
            sum(got == wanted for (_, got), wanted in zip(seen, expected, strict=True)),
        )
        yield who, "the rewards that occurred", [0.0, 0.5, 1.0], sorted({got for _, got in seen})
        yield (
            who,
            "the weights changed",
            True,
            not before.equal(torch.nn.utils.parameters_to_vector(model.parameters())),
        )


def main() -> None:
    assert not importlib.util.find_spec("evalplane")
    request = urllib.request.Request(
        f"{SERVER}/v1/adapters/{ADAPTER.name}", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    with urllib.request.urlopen(request) as response:
        ADAPTER.write_bytes(response.read())
    rows = [*verl_sandbox_client(), *verl_loader(), *sandbox_fusion_client(), *trl_trainer()]
    versions = {name: version(name) for name in ("verl", "trl", "sandbox-fusion", "transformers", "torch")}
    Path("results.json").write_text(json.dumps({"rows": rows, "versions": versions}))


if __name__ == "__main__":
    main()
