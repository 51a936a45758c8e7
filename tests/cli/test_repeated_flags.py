"""No flag of any command drops input when it is given twice."""

import pytest
from typer.core import TyperGroup, TyperOption
from typer.main import get_command

from evalplane.cli.application import app
from evalplane.cli.parser import refuse_repeats
from evalplane.domain.errors import BadInput

ROOT = get_command(app)


def flags(command=ROOT, path=()):
    if isinstance(command, TyperGroup):
        for name, child in command.commands.items():
            yield from flags(child, (*path, name))
    else:
        yield from ((path, option) for option in command.params if isinstance(option, TyperOption))


def test_every_flag_of_every_command_either_adds_up_or_is_refused():
    refused = set()
    for path, option in flags():
        first, last = option.opts[0], option.opts[-1]
        if option.is_flag:
            same, conflicting = [first, last], option.secondary_opts and [first, option.secondary_opts[0]]
        else:
            same = [first, "a=1", last, "a=1"]
            is_keyed = "=" in (option.metavar or "")
            conflicting = [first, "a=1", last, "a=2"] if is_keyed or not option.multiple else None
        refuse_repeats(ROOT, [*path, *same])
        if conflicting:
            with pytest.raises(BadInput, match=first):
                refuse_repeats(ROOT, [*path, *conflicting])
            refused.add((*path, last))
    assert refused >= {("run", "--model"), ("run", "--role"), ("runs", "--label"), ("token", "create", "--role")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run starter -m a --model=b", "-m/--model is given more than once, as 'a' and as 'b'. A run has one model"),
        ("run starter --samples a.jsonl --samples b.jsonl", "join the files into one"),
        ("run starter -n1 -n2", "as '1' and as '2'"),
        ("run starter --cache --no-cache", "--cache and --no-cache do not go together"),
        ("run starter --label step=1 --label step=2", "--label gives 'step' twice, as '1' and as '2'"),
        ("run starter -O a-b=1 -O a_b=2", "gives 'a_b' twice"),
        ("run livecodebench --release v5 -O release=v6", "--release and -O release=... set the same option"),
        ("run stdio --float-tolerance --float-tolerance 0.1", "as '1e-6' and as '0.1'"),
        ('run starter -m a --extra-body {"top_k":1,"top_k":2}', "--extra-body gives 'top_k' twice"),
        ("run starter --base-url http://a/?key=1 --base-url http://b", "more than once, with different values."),
        ("show run Starter/0 --task Starter/1", "name one task"),
        ("table --json --format csv", "--json does not go together with --format csv"),
    ],
)
def test_a_conflict_is_refused_before_any_work(command, words, message):
    done = command(*words.split())
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_what_may_be_repeated_adds_up_and_a_value_may_look_like_a_flag(command, programs):
    words = "--task Starter/0 --task Starter/1 -k 1 -k 2 --label a=1 --label b=2 -r 2 -r 2 --stop -r --stop 3"
    done = command("run", "starter", "-m", "a", "--base-url", "http://127.0.0.1:1/v1", "--dry-run", *words.split())
    assert done.code == 0, done.err
    assert [done.json[key] for key in ("tasks", "k", "labels")] == [
        ["Starter/0", "Starter/1"],
        [1, 2],
        {"a": "1", "b": "2"},
    ]
    assert done.json["generation"]["stop"] == ["-r", "3"]
