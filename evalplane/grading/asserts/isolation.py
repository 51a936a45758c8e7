"""Decides whether tests have to run in the program's process.

Between processes, data is copied and other objects are used through remote calls. That is exact for tests that call the
program and check what it returns. It is not exact for tests that patch the program, mutate or keep its data, or inspect
its objects. Only the tests are analysed, so a program cannot force the weaker, shared-process grading.
"""

import ast
import builtins
import math
from collections.abc import Iterator

from evalplane.domain.asserts import EQUALITY_METHOD, FURTHER_NAMES, USUAL_NAMES
from evalplane.grading.asserts.names import Names, PreambleNames, bound_names
from evalplane.grading.asserts.steps import FUNCTIONS, called_name, is_test_case


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Modules that compute with data, and have no state that the program would need to see.
_PURE_MODULES = _words(
    "__future__ base64 bisect cmath collections copy datetime decimal fractions functools hashlib heapq itertools json "
    "math numpy numpy.linalg numpy.testing operator pytest random re scipy.special statistics string typing unittest"
)
_PURE_MEMBERS = {
    "contextlib": _words("redirect_stdout redirect_stderr suppress"),
    "io": _words("StringIO"),
    "sys": _words("exit float_info getsizeof maxsize stderr stdout version_info"),
}
_SHARING_ATTRIBUTES = _words(
    "Callable Generator IsolatedAsyncioTestCase Iterable Iterator MonkeyPatch abc assertIs assertIsNot assertLogs "
    "assertNoLogs assertWarns assertWarnsRegex compile deprecated_call getcontext localcontext mock seed seterr "
    "shares_memory warns"
)
_SHARING_BUILTINS = _words(
    "callable delattr dir eval exec getattr globals hasattr id issubclass locals memoryview open setattr vars"
)
_SHARING_FIXTURES = _words(
    "capfd capfdbinary caplog capsysbinary monkeypatch recwarn tmp_path tmp_path_factory tmpdir tmpdir_factory"
)
_MUTATORS = _words(
    "add append appendleft clear discard extend extendleft fill insert pop popitem popleft remove reverse setdefault "
    "update heappush heappop heapify insort shuffle"
)
_SERIALIZABLE_CLASSES = _words(
    "Counter Decimal Exception Fraction OrderedDict bool bytearray bytes complex date datetime deque dict float "
    "frozenset int list ndarray range set str timedelta tuple"
)
_CONTAINER_LITERALS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_CONTAINERS = _words("Counter defaultdict deque dict list set")
# Each call between the processes costs tens of microseconds, which count towards the program's time.
_MAX_CALLS = 5000


def needs_shared_process(nodes: list[ast.AST], names: Names, preamble: PreambleNames) -> bool:
    flow = _DataFlow(nodes, names)
    return (
        any(_is_sharing_import(node, flow) or _is_sharing_syntax(node, flow) for node in nodes)
        or any(_is_impure(module, member, flow, name) for name, (module, member) in _usual(names, preamble).items())
        or any(_holds_a_result(node.body, flow) for node in nodes if isinstance(node, ast.Module | ast.FunctionDef))
        or not _SHARING_BUILTINS.isdisjoint(names.others)
        or _needs_the_programs_preamble(names, preamble, flow)
    )


class _DataFlow:
    """Tracks which variables may hold a value from the program. It goes by name alone, so it over-approximates."""

    def __init__(self, nodes: list[ast.AST], names: Names) -> None:
        self.classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
        self.functions = {node.name: node for node in nodes if isinstance(node, FUNCTIONS)}
        self.last_read: dict[str, int] = {}  # the last line that reads each variable
        self.members: dict[str, set[str]] = {}  # by variable, the attributes that are read
        self.first_given: dict[str, int] = {}  # by variable, the line at which the program gets it
        self.plain_type_calls: set[ast.AST] = set()
        self.derived = {*names.taken, "candidate", "solution", "__solution__"}
        self.sources: dict[str, list[ast.expr]] = {}  # by variable, what is assigned to it
        self._contents: dict[str, list[ast.expr]] = {}  # by variable, what is inserted into it
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        self._called = set(map(called_name, calls))
        for call in calls:
            if called_name(call) in self.functions or "aises" in called_name(call):  # These call their arguments.
                self._called.update(map(_variable, call.args))
        for node in nodes:
            self._record(node)
        flows = [*self.sources.items(), *self._contents.items()]
        while True:
            found = {name for name, values in flows if name not in self.derived and any(map(self.is_derived, values))}
            if not found:
                break
            self.derived |= found
        for call in calls:
            if self.is_derived(call.func):
                for name in filter(None, map(_variable, _arguments(call))):
                    self.first_given[name] = min(self.first_given.get(name, call.lineno), call.lineno)

    def is_derived(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in self.classes:
            return False
        if isinstance(node, ast.Name | ast.Attribute) and _variable(node):
            return _variable(node) in self.derived
        return not isinstance(node, ast.Constant) and any(map(self.is_derived, ast.iter_child_nodes(node)))

    def is_instance(self, node: ast.AST) -> bool:
        """Whether the value was created by calling one of the program's classes."""
        name = _variable(node)
        if name:
            values = self.sources.get(name, [])
            made = [value for value in values if isinstance(value, ast.Call)]
            return bool(made) and len(made) == len(values) and all(map(self.is_instance, made))
        return isinstance(node, ast.Call) and called_name(node)[:1].isupper() and self.is_derived(node.func)

    def is_own_container(self, node: ast.AST) -> bool:
        """Whether the tests created this container. It may still hold values that the program returned."""
        values = self.sources.get(_variable(node), [])
        return bool(values) and all(
            isinstance(value, _CONTAINER_LITERALS)
            or (isinstance(value, ast.Call) and called_name(value) in _CONTAINERS)
            for value in values
        )

    def is_read_as_data(self, name: str) -> bool:
        is_class = name[0].isupper() and not name.isupper()
        return name in self.last_read and name not in self._called and not is_class

    def is_changeable(self, name: str) -> bool:
        fixed = ast.Constant | ast.JoinedStr | ast.UnaryOp
        values = [value for value in self.sources.get(name, []) if not self.is_derived(value)]
        return not all(isinstance(value, fixed) or _is_range(value) for value in values)

    def _record(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            name = _variable(node)
            if name:
                self.last_read[name] = max(self.last_read.get(name, 0), node.lineno)
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                self.members.setdefault(node.value.id, set()).add(node.attr)
        for target, value in self._assignments(node):
            for name in _targets(target):
                self.sources.setdefault(name, []).append(value)
        match node:
            case ast.Assign([ast.Subscript(container)], value):
                self._contents.setdefault(_root(container), []).append(value)
            case ast.Call(ast.Attribute(container, method), values) if method in _MUTATORS:
                self._contents.setdefault(_root(container), []).extend(values)
            case ast.Compare(ast.Call(ast.Name("type")) as call, _, [other]):
                kinds = other.elts if isinstance(other, ast.Tuple | ast.List | ast.Set) else [other]
                if all(isinstance(vars(builtins).get(getattr(kind, "id", "")), type) for kind in kinds):
                    self.plain_type_calls |= {call, node}
            case ast.ImportFrom("solution", aliases):
                self.derived |= {alias.asname for alias in aliases if alias.asname}
            case ast.alias("solution", str(name)):
                self.derived.add(name)

    def _assignments(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.expr]]:
        match node:
            case ast.Assign(targets, value):
                yield from ((target, value) for target in targets)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.AugAssign(target, _, value):
                yield target, value
            case ast.NamedExpr(target, value) | ast.For(target, value) | ast.comprehension(target, value):
                yield target, value
            case ast.withitem(value, ast.expr() as target):
                yield target, value
            case ast.FunctionDef(name):  # Its results are tracked under its name, as for a fixture.
                results = (part.value for part in ast.walk(node) if isinstance(part, ast.Return | ast.Yield))
                yield from ((ast.Name(name), result) for result in results if result)
            case ast.Call() if function := self.functions.get(called_name(node)):
                parameters = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
                yield from zip(map(ast.Name, parameters), node.args, strict=False)
                yield from ((ast.Name(keyword.arg), keyword.value) for keyword in node.keywords if keyword.arg)


def _variable(node: ast.AST) -> str:
    """The name of a variable or of a test class's field, or "" for any other node."""
    if isinstance(node, ast.Attribute):
        return f"self.{node.attr}" if getattr(node.value, "id", "") in ("self", "cls") else ""
    return node.id if isinstance(node, ast.Name) else ""


def _targets(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Tuple | ast.List):
        return [name for part in node.elts for name in _targets(part)]
    return _targets(node.value) if isinstance(node, ast.Starred) else list(filter(None, [_variable(node)]))


def _root(node: ast.AST) -> str:
    while not _variable(node) and isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _variable(node)


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _is_range(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and called_name(node) == "range"


def _usual(names: Names, preamble: PreambleNames) -> dict[str, tuple[str, str]]:
    used = names.others - preamble.defined.keys()
    return {name: origin for name, origin in (USUAL_NAMES | FURTHER_NAMES).items() if name in used}


def _is_impure(module: str, member: str, flow: _DataFlow, name: str) -> bool:
    """Whether the tests use a module or member whose state the program may need. `name` is their name for it."""
    if module == "solution" or (member != "*" and name not in flow.last_read):
        return False
    if module in _PURE_MEMBERS:
        return not ({member} if member else flow.members.get(name, set())) <= _PURE_MEMBERS[module]
    return module not in _PURE_MODULES or member in _SHARING_ATTRIBUTES


def _is_sharing_import(node: ast.AST, flow: _DataFlow) -> bool:
    if isinstance(node, ast.Import):
        return any(_is_impure(alias.name, "", flow, *bound_names(alias)) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return any(_is_impure(node.module or "", alias.name, flow, alias.asname or alias.name) for alias in node.names)
    return False


def _is_sharing_syntax(node: ast.AST, flow: _DataFlow) -> bool:
    match node:
        case ast.Call():
            return _is_sharing_call(node, flow)
        case ast.Compare(left, operators, others):
            sides = zip(operators, [left, *others], others, strict=False)
            return node not in flow.plain_type_calls and any(_is_sharing_operation(*side, flow) for side in sides)
        case ast.BinOp(left, operator, right):
            return _is_sharing_operation(operator, left, right, flow)
        case ast.AugAssign(target) if flow.is_instance(target):
            return True
        case ast.Attribute(value, _, ast.Store() | ast.Del()) | ast.Subscript(value, _, ast.Store() | ast.Del()):
            is_item_of_instance = isinstance(node, ast.Subscript) and flow.is_instance(value)
            return not is_item_of_instance and _changes_shared_data(value, node.lineno, flow)
        case ast.Attribute(ast.Compare()) if (
            not {"np", "numpy"} & flow.last_read.keys()
        ):  # A table's elementwise result.
            return True
        case ast.ImportFrom("solution", aliases):  # A variable may change after it is copied.
            return any(flow.is_read_as_data(alias.asname or alias.name) for alias in aliases)
        case ast.Attribute(_, name):
            return name in _SHARING_ATTRIBUTES or (name.startswith("__") and name not in ("__stdout__", "__stderr__"))
        case ast.Assign(_, ast.Attribute(value)) if flow.is_instance(value):  # It may change while the test holds it.
            return True
        case ast.ClassDef():
            return not _is_plain_class(node, flow)
        case ast.FunctionDef(decorator_list=decorators):
            return any(flow.is_derived(getattr(decorator, "func", decorator)) for decorator in decorators)
        case ast.arg(name):
            return name in _SHARING_FIXTURES
        case ast.For() | ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
            return _count_iterations(node) > _MAX_CALLS and any(
                isinstance(part, ast.Call) and flow.is_derived(part.func) for part in ast.walk(node)
            )
    return isinstance(node, ast.AsyncFunctionDef | ast.Match)


def _is_sharing_operation(operator: ast.AST, left: ast.expr, right: ast.expr, flow: _DataFlow) -> bool:
    """Copies lose their identity, and the program's overloaded operators are never given the tests' data."""
    if isinstance(operator, ast.Is | ast.IsNot):
        return not any(isinstance(side, ast.Constant) for side in (left, right))
    if isinstance(operator, ast.In | ast.NotIn):
        return flow.is_instance(right)
    is_mixed = flow.is_derived(left) != flow.is_derived(right)
    return is_mixed and (flow.is_instance(left) or flow.is_instance(right))


def _is_sharing_call(call: ast.Call, flow: _DataFlow) -> bool:
    name, given = called_name(call), _arguments(call)
    if isinstance(call.func, ast.Name) and name == "type":
        return call not in flow.plain_type_calls
    if name in ("isinstance", "assertIsInstance", "assertNotIsInstance") and len(call.args) > 1:
        return not _is_serializable_class(call.args[1], flow)
    receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
    if receiver and len(call.args) == 1 and EQUALITY_METHOD.fullmatch(name) and flow.is_derived(receiver):
        return True
    is_sorting_a_part = name == "sort" and isinstance(receiver, ast.Attribute | ast.Subscript)
    if (name in _MUTATORS or is_sorting_a_part) and not (receiver is None and flow.is_derived(call.func)):
        is_function = name.startswith(("heap", "insort", "shuffle"))
        changed = given[0] if is_function and given else receiver
        if changed and not flow.is_instance(changed) and _changes_shared_data(changed, call.lineno, flow):
            return True
    if not flow.is_derived(call.func):
        return False
    # An exception from a callback would lose its message when it crosses the program's process.
    callbacks = (flow.functions[variable] for variable in map(_variable, given) if variable in flow.functions)
    if any(isinstance(part, ast.Raise | ast.Assert) for callback in callbacks for part in ast.walk(callback)):
        return True
    # An object may keep an argument, and change it during a later call.
    is_method = receiver is not None and flow.is_instance(receiver) and not _is_leetcode(receiver, flow)
    kept = [variable for variable in map(_variable, given) if flow.is_changeable(variable)]
    is_read_later = any(flow.last_read[variable] > (call.end_lineno or 0) for variable in kept)
    return is_read_later and (is_method or flow.is_instance(call))


def _holds_a_result(body: list[ast.stmt], flow: _DataFlow) -> bool:
    """Whether a method's result is read again after a call made for its side effects, which may have mutated it."""
    held: set[str] = set()
    exposed: set[str] = set()
    for statement in body:
        if exposed and any(_variable(part) in exposed and _is_read(part) for part in ast.walk(statement)):
            return True
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(owner))) if flow.is_instance(owner):
                held.add(name)
                exposed.discard(name)
            case ast.Expr(ast.Call(ast.Attribute(owner))) if flow.is_instance(owner):
                exposed |= held
    return False


def _is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _is_serializable_class(node: ast.expr, flow: _DataFlow) -> bool:
    if isinstance(node, ast.Tuple):
        return all(_is_serializable_class(part, flow) for part in node.elts)
    name = getattr(node, "id", getattr(node, "attr", ""))
    return (
        name in _SERIALIZABLE_CLASSES
        or name.endswith(("Error", "Node"))
        or name in flow.classes
        or flow.is_derived(node)
    )


def _is_leetcode(receiver: ast.expr, flow: _DataFlow) -> bool:
    values = flow.sources.get(_variable(receiver), [receiver])
    return all(isinstance(value, ast.Call) and called_name(value) == "Solution" for value in values)


def _changes_shared_data(target: ast.AST, line: int, flow: _DataFlow) -> bool:
    """Whether the mutated value came from the program, or was passed to it earlier."""
    is_programs = flow.is_derived(target) and not flow.is_own_container(target)
    return is_programs or flow.first_given.get(_root(target), line) < line


def _is_plain_class(node: ast.ClassDef, flow: _DataFlow) -> bool:
    """Whether this is a test class, or a simple record such as a tree node."""
    if any(map(flow.is_derived, [*node.bases, *node.decorator_list, *node.keywords])):
        return False
    if node.name.startswith("Test") or is_test_case(node, flow.classes):
        return True
    members = [getattr(member, "name", "") for member in node.body if not isinstance(member, ast.Expr)]
    return not (node.bases or node.decorator_list) and set(members) <= {"__init__", "__repr__"}


def _count_iterations(node: ast.AST) -> float:
    loops = [node.iter] if isinstance(node, ast.For) else [loop.iter for loop in getattr(node, "generators", ())]
    ranges = [loop.args for loop in loops if isinstance(loop, ast.Call) and _is_range(loop)]
    own = math.prod(max(map(_number, bounds), default=1) for bounds in ranges)
    return own * max(map(_count_iterations, ast.iter_child_nodes(node)), default=1)


def _number(node: ast.expr) -> float:
    match node:
        case ast.Constant(int(value)):
            return min(value, 1e9)
        case ast.BinOp(left, ast.Pow(), right):
            return min(math.pow(_number(left), min(_number(right), 20)), 1e9)
        case ast.BinOp(left, ast.Mult(), right):
            return min(_number(left) * _number(right), 1e9)
        case ast.BinOp(left, ast.Add() | ast.Sub()):
            return _number(left)
    return 1


def _needs_the_programs_preamble(names: Names, preamble: PreambleNames, flow: _DataFlow) -> bool:
    """Whether the tests cannot use their own copy of the preamble: its helpers keep state, or its classes are more than
    records."""
    used = {name: preamble.defined[name] for name in names.helpers if name in preamble.defined}
    for name, node in used.items():
        if isinstance(node, ast.ClassDef) and (node.bases or node.keywords or "__slots__" in _stored_in(node)):
            return True
        if isinstance(node, ast.Import | ast.ImportFrom) and _is_sharing_import(node, flow):
            return True
        if isinstance(node, ast.Assign | ast.AnnAssign) and any(
            name in used_globals for used_globals in preamble.used_globals.values()
        ):
            return True
    return any(isinstance(part, ast.Global) for node in used.values() for part in ast.walk(node))


def _stored_in(node: ast.ClassDef) -> set[str]:
    return {name for member in node.body for name in bound_names(member)}
