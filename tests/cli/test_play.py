"""A person in the model's place, driven through Textual's pilot."""

import asyncio
import base64
import io
import json
import os
import pty
import subprocess
import time
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler

import psutil
import pytest
from PIL import Image
from textual.widgets import Static, TextArea

from evalplane.app.config import load_spec
from evalplane.cli.flags import to_config
from evalplane.cli.play import pictures
from evalplane.cli.play.arguments import Invalid, parse_json
from evalplane.cli.play.forms import NULL, VALUE, CallForm, FormError
from evalplane.cli.play.screen import PlayApp, TurnCame
from evalplane.cli.play.session import PlayOptions, open_session
from evalplane.cli.play.transcript import Picture
from evalplane.domain.models import ModelRequest
from evalplane.executor.person import PersonTurn
from testkit import support
from testkit.agents import EXAMPLES, SOLVES, harbor_task


class Player:
    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    @property
    def shown(self):
        return "\n".join(str(widget.content) for widget in self.app.screen.query(Static) if widget.display)

    async def until(self, text):
        deadline = time.monotonic() + 90
        while not (text() if callable(text) else text in self.shown):
            assert time.monotonic() < deadline, self.shown
            await asyncio.sleep(0.02)

    async def say(self, text):
        await self.until("Your turn.")
        self.app.message.text = text
        await self.press("ctrl+s")

    async def call(self, place=None, **typed):
        """`place` is the tool's, where there are several."""
        await self.until("Your turn.")
        await self.press("ctrl+t", *([] if place is None else ["down"] * place + ["enter"]))
        await self.pilot.pause()
        form = self.app.query(CallForm).last()
        await self.fill(form, **typed)
        return form

    async def fill(self, form, **typed):
        for name, text in typed.items():
            editor = form.rows[name].editor
            setattr(editor, "text" if isinstance(editor, TextArea) else "value", text)
        await self.pilot.pause()


def drive(app, moves, size=(80, 24)):
    async def run():
        async with app.run_test(size=size) as pilot:
            await moves(Player(pilot))

    asyncio.run(run())


@pytest.fixture
def play(storage, tier, here):
    def run_session(taskset, moves, options=PlayOptions(), **flags):  # noqa: B008
        with open_session(load_spec({**to_config(flags), "taskset": str(taskset)})[0], options) as session:
            drive(session.app, moves)
        return session

    return run_session


def one_turn(moves, *schemas, content="hello", description="", **settings):
    """The UI alone, at one request. Gives the reply, if one was sent."""
    named = {"name": "t", "description": description}
    tools = [{"type": "function", "function": {**named, "parameters": schema}} for schema in schemas]
    turn = PersonTurn(
        ModelRequest.model_construct(messages=({"role": "user", "content": content},), tools=tuple(tools)), Future()
    )
    app = PlayApp("a title", **{"loads_images": False, **settings})
    app.on_start = lambda: app.post_message(TurnCame(turn))
    drive(app, moves)
    return turn.reply.result(0) if turn.reply.done() else None


def png(colour="red"):
    Image.new("RGB", (6, 4), colour).save(data := io.BytesIO(), "png")
    return data.getvalue()


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_a_code_task_is_played_marked_saved_and_kept_from_models_scores(cli, play, here):
    async def moves(player):
        await player.until("def f(x):")
        await player.press("ctrl+r", "h", "m")
        await player.say("```python\ndef f(x):\n    return 3 * x\n```")
        await player.until("expected: 2")

    dataset = here.jsonl("tasks.jsonl", [support.task_row()])
    run = play("starter", moves, PlayOptions(save=here.path / "trace.json"), dataset=dataset).run
    saved = here.read("trace.json")
    assert (saved["status"], saved["answer"]["by_person"], saved["answer"]["calls"][0]["reply"]["reasoning"]) == (
        "test_failure",
        True,
        "hm",
    )
    assert "played by a person" in cli("show", run.id).out
    assert "was played by a person" in cli("regrade", run.id).err
    assert f'"run_id": "{run.id}"' not in cli("table", "--json").out


def test_the_single_turn_example_without_a_score(play):
    async def moves(player):
        await player.say("anything")
        await player.until("ungraded")

    record = play(EXAMPLES / "reverse_words.py", moves, PlayOptions(is_scored=False), task=["7"]).record
    assert (record.task_id, record.verdict.rewards, record.answer.text) == ("7", {}, "anything")


def test_the_word_game_with_parallel_calls(play):
    async def moves(player):
        await player.until("image: 120 x 24")
        assert max(widget.region.right for widget in player.app.query(Static)) <= 80
        await player.call(word="stare"), await player.call(word="caner")
        await player.press("ctrl+s")
        await player.until("green yellow yellow yellow yellow")
        await player.call(word="crane")
        await player.press("ctrl+s")
        await player.until("rewards: found 1")
        assert "another conversation" not in player.shown

    (trace,) = play(EXAMPLES / "word_game.py", moves).record.answer.traces
    assert (trace.model, trace.for_training, trace.ending, trace.turns) == ("a person", False, "is_over", 2)


def test_one_seat_of_poker_against_a_model(play, endpoint):
    async def moves(player):
        await player.until("You hold the King. Moves so far: BET.")
        await player.say("BET")
        await player.until("reward 2")

    endpoint.answer = lambda seen: {"content": "BET"}
    session = play(EXAMPLES / "kuhn_poker.py", moves, task=["Jack-King-seat1"], model="scripted", base_url=endpoint.url)
    assert [(trace.role, trace.model) for trace in session.record.answer.traces] == [
        ("opponent", "scripted"),
        ("solver", "a person"),
    ]


def test_a_harbor_task_to_a_verdict_and_quitting_while_a_tool_runs(play, here):
    async def solves(player):
        await player.call(0, command=SOLVES)
        await player.press("ctrl+s")
        await player.until("[exit code 0]")
        await player.say("finished")
        await player.until("rewards: reward 1")

    async def quits(player):
        await player.call(0, command="sleep 301; true")
        await player.press("ctrl+s")
        await player.until(lambda: sleepers.extend(support.descendants(psutil.Process(), "sleep 301")) or sleepers)
        assert "Waiting: the tools are running" in player.shown
        await player.press("ctrl+q")

    sleepers, folder = [], harbor_task(here.path / "task", "[agent]\ntimeout_sec = 600")
    assert play("harbor", solves, dataset=folder).record.verdict.status == "passed"
    record = play("harbor", quits, dataset=folder).record
    assert (record.verdict.status, record.verdict.reason, record.answer.traces[0].turns) == (
        "cancelled",
        "the person quit",
        1,
    )
    assert not any(map(support.is_alive, sleepers))


def test_a_form_gives_each_value_its_real_type_and_explains_what_is_wrong():
    def optional(kind):
        return {"anyOf": [{"type": kind}, {"type": "null"}], "default": None}

    properties = {
        "code": {"type": "string"},
        "empty": {"type": "string"},
        "count": {"type": "integer", "minimum": 1},
        "share": {"type": "number"},
        "on": {"type": "boolean"},
        "level": {"$ref": "#/$defs/Level"},
        "limit": optional("integer"),
        "absent": optional("string"),
        "cleared": optional("boolean"),
        "blank": {"type": ["string", "null"]},
        "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
        "nested": {"type": "array", "items": {"type": "object", "required": ["a"]}},
        "free": {"type": "object"},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties][:6],
        "$defs": {"Level": {"enum": [1, "[b]two"]}},
    }

    def problems(form):
        return {name: str(row.problem.content) for name, row in form.rows.items() if row.problem.display}

    async def moves(player):
        form = await player.call(
            count="many", share="inf", level="1", limit="5", either='"5"', nested="[{", free='{"k": [1]}'
        )
        await player.press("a", "enter", "b", "ctrl+s")
        assert problems(form).keys() == {"count", "share", "on", "nested"}
        assert (problems(form)["count"], form.rows["nested"].typed) == ("should be a whole number", "[{")
        await player.fill(form, count="0", share="2.5", on="false", nested="[{}]")
        form.rows["cleared"].mode.value, form.rows["blank"].mode.value = NULL, VALUE
        await player.press("ctrl+s")
        assert problems(form) == {
            "count": "0 is less than the minimum of 1",
            "nested": "at nested.0: 'a' is a required property",
        }
        await player.fill(form, count="3", nested='[{"a": 1}]')
        await player.press("ctrl+s")
        assert problems(form) == {"empty": "This is empty. Send again to send it so."}
        await player.press("ctrl+s")

    sent = {
        "code": "a\nb",
        "empty": "",
        "count": 3,
        "share": 2.5,
        "on": False,
        "level": 1,
        "limit": 5,
        "cleared": None,
        "blank": "",
    }
    assert one_turn(moves, schema).tool_calls[0].arguments == json.dumps(
        sent | {"either": "5", "nested": [{"a": 1}], "free": {"k": [1]}}
    )


def test_what_no_form_can_say_is_typed_as_json(monkeypatch):
    plain = {"type": "object", "properties": {"n": {"type": "integer"}}}
    schemas = [
        {"type": "array"},
        {"type": "object"},
        {"oneOf": [plain, {"type": "string"}]},
        plain,
        {"type": "object", "properties": {}},
    ]
    monkeypatch.setenv("VISUAL", 'sh -c \'echo \\"edited\\" > "$0"\'')

    async def moves(player):
        forms = [await player.call(place) for place in range(3)]
        await player.press("ctrl+o")
        forms[0].raw.text, forms[1].raw.text = "{}", '{"any": NaN}'
        await player.call(3, n="4")
        await player.press("ctrl+l")
        await player.call(4), await player.call(0)
        await player.press("ctrl+g", "ctrl+s")
        assert [str(widget.content) for widget in player.app.query(FormError) if widget.display] == [
            "{} is not of type 'array'",
            "not valid JSON: NaN is not a number",
        ]
        forms[0].raw.text, forms[1].raw.text = "[1]", '{"any": 1}'
        await player.press("ctrl+s")

    assert [json.loads(call.arguments) for call in one_turn(moves, *schemas).tool_calls] == [
        [1],
        {"any": 1},
        "edited",
        {"n": 4},
        {},
    ]


@pytest.mark.parametrize("loads_images", [False, True])
def test_content_stays_text_and_outside_images_load_only_when_allowed(tmp_path, loads_images):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200), self.end_headers(), self.wfile.write(png())

        def log_message(self, *_):
            pass

    async def moves(player):
        await player.until(lambda: len(player.app.query(Picture)) == 5 and "loading" not in player.shown)
        assert "[bold red]a[/] [@click=app.quit]b \\x1b[2J" in player.shown
        assert all(f"cannot be shown: {kind}" in player.shown for kind in ("input_audio", "object"))
        assert (player.shown.count("6 x 4]"), player.shown.count("--allow-external-images")) == (
            (3, 0) if loads_images else (1, 3)
        )
        assert ("not a PNG" in player.shown, "not a regular file" in player.shown) == (True, loads_images)

    (tmp_path / "a.png").write_bytes(png())
    os.mkfifo(tmp_path / "pipe")
    with support.serving(Handler) as url:
        sources = [
            f"data:image/png;base64,{base64.b64encode(png()).decode()}",
            "data:,junk",
            url,
            f"file://{tmp_path}/a.png",
            str(tmp_path / "pipe"),
        ]
        text = {"type": "text", "text": "[bold red]a[/] [@click=app.quit]b \x1b[2J"}
        one_turn(
            moves, content=[text, *map(image, sources), {"type": "input_audio"}, object()], loads_images=loads_images
        )
    assert len(asked) == loads_images


@pytest.mark.parametrize(
    "text",
    ["Lists [PATH] [ @click=app.quit]here", "Reads a file, such as one of those that lie under [/workspace/src/a.py]"],
)
def test_a_tools_description_stays_text(text):
    async def moves(player):
        await player.until(lambda: player.app.query("CollapsibleTitle"))
        assert text[:55] in str(player.app.query("CollapsibleTitle").first().render())

    one_turn(moves, {"type": "object"}, description=text)


@pytest.mark.parametrize("typed", ["1e999", "[-Infinity]"])
def test_a_number_that_json_cannot_hold_is_refused(typed):
    with pytest.raises(Invalid, match="is not a number"):
        parse_json(typed)


def test_an_image_is_drawn_in_its_colours_and_a_large_one_is_refused(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(png("blue"))
    drawing = pictures.drawn(pictures.load(str(path))[0], 80, 10)
    assert (drawing.plain, {span.style.color.triplet for span in drawing.spans if span.style}) == (
        "▀" * 6 + "\n" + "▀" * 6,
        {(0, 0, 255)},
    )
    Image.new("1", (6000, 6000)).save(path)
    with pytest.raises(ValueError, match="pixels"):
        pictures.load(str(path))
    os.truncate(path, pictures.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over 10 MiB"):
        pictures.load(str(path))


def test_without_a_terminal_it_says_so(command):
    done = command("play", "starter")
    assert (done.code, "needs a terminal" in done.err) == (2, True)


def test_a_ui_that_cannot_start_ends_the_command_and_the_trial(cli):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "TEXTUAL_DRIVER": "no_such_module:Driver"}
    done = subprocess.run(
        [*support.EVALPLANE, "play", "starter"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=environment,
        timeout=120,
        check=False,
    )
    said = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert (done.returncode, "the terminal UI failed" in said, "Traceback" in said) == (1, True, False), said
    assert cli("runs", "--json").json[0]["state"] == "cancelled"
