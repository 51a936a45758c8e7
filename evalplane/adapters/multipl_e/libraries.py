"""Stand-ins for two libraries that the tests import and that conda-forge lacks."""

from evalplane.grading import Language

_LUAUNIT = """\
local luaunit = {LuaUnit = {}}

local function equal(actual, expected)
    if type(actual) ~= "table" or type(expected) ~= "table" then return actual == expected end
    if #actual ~= #expected then return false end
    for key, value in pairs(actual) do
        if not equal(value, expected[key]) then return false end
    end
    for key in pairs(expected) do
        if rawget(actual, key) == nil then return false end
    end
    return true
end

local function show(value, depth)
    if type(value) == "string" then return string.format("%q", value) end
    if type(value) ~= "table" or depth > 3 then return tostring(value) end
    local parts = {}
    for key, item in pairs(value) do
        parts[#parts + 1] = (key == #parts + 1 and "" or tostring(key) .. "=") .. show(item, depth + 1)
    end
    return "{" .. table.concat(parts, ", ") .. "}"
end

function luaunit.assertEquals(actual, expected)
    if not equal(actual, expected) then error("expected " .. show(expected, 0) .. ", got " .. show(actual, 0), 2) end
end

function luaunit.LuaUnit.run()
    test_humaneval()
    return 0
end

return luaunit
"""

_TUPLE = """\
package org.javatuples;
import java.util.*;

public abstract class Tuple implements Iterable<Object>, Comparable<Tuple>, java.io.Serializable {
    private final List<Object> values;

    Tuple(Object... values) { this.values = Collections.unmodifiableList(Arrays.asList(values)); }

    public int getSize() { return values.size(); }
    public Object getValue(int index) { return values.get(index); }
    public Iterator<Object> iterator() { return values.iterator(); }
    public boolean contains(Object value) { return values.contains(value); }
    public boolean containsAll(Collection<?> others) { return values.containsAll(others); }
    public boolean containsAll(Object... others) { return values.containsAll(Arrays.asList(others)); }
    public int indexOf(Object value) { return values.indexOf(value); }
    public int lastIndexOf(Object value) { return values.lastIndexOf(value); }
    public List<Object> toList() { return values; }
    public Object[] toArray() { return values.toArray(); }
    public String toString() { return values.toString(); }
    // As the library's, so that a HashMap has the same order.
    public int hashCode() { return 31 + values.hashCode(); }
    public boolean equals(Object other) { return other instanceof Tuple && values.equals(((Tuple) other).values); }

    public int compareTo(Tuple other) {
        for (int i = 0; i < Math.min(getSize(), other.getSize()); i++) {
            int order = ((Comparable<Object>) getValue(i)).compareTo(other.getValue(i));
            if (order != 0) return order;
        }
        return Integer.compare(getSize(), other.getSize());
    }

    static <X> List<X> take(Iterable<X> items, int size) {
        List<X> list = new ArrayList<>();
        items.forEach(list::add);
        if (list.size() != size) throw new IllegalArgumentException("needs " + size + " elements");
        return list;
    }
}
"""
_TUPLE_NAMES = ("Unit", "Pair", "Triplet", "Quartet", "Quintet", "Sextet", "Septet", "Octet", "Ennead", "Decade")


def with_luaunit(lua: Language) -> Language:
    test = 'require("luaunit").assertEquals({1, {a = 2}}, {1, {a = 2}}) print(42)'
    return lua.with_changes(
        files=lua.files | {"luaunit.lua": _LUAUNIT},
        environment=lua.environment | {"LUA_PATH": "$ASSETS/?.lua"},
        self_test={"program": test, "output": "42"},
    )


def with_javatuples(java: Language) -> Language:
    classes = {f"tuples/{name}.java": _tuple_class(size) for size, name in enumerate(_TUPLE_NAMES, start=1)}
    test = """class Problem { public static void main(String[] arguments) {
        System.out.println(org.javatuples.Pair.with(1, 2).setAt1(42).getValue1()); } }"""
    return java.with_changes(
        files=java.files | classes | {"tuples/Tuple.java": _TUPLE},
        setup=f"javac -nowarn -d classes tuples/*.java\n{java.setup}",
        self_test={"program": test, "output": "42"},
    )


def _tuple_class(size: int) -> str:
    name = _TUPLE_NAMES[size - 1]
    fields = [(letter, f"value{index}") for index, letter in enumerate("ABCDEFGHIJ"[:size])]
    types, values = (", ".join(column) for column in zip(*fields, strict=True))
    parameters = ", ".join(map(" ".join, fields))
    uniform = f"static <X> {name}<{', '.join('X' * size)}>"
    taken = ", ".join(f"list.get({index})" for index in range(size))

    def derived(method: str, parts: list[tuple[str, str]]) -> str:
        """A method that returns a tuple of `parts`, if there is a class of that size."""
        if not 0 < len(parts) <= len(_TUPLE_NAMES):
            return ""
        result = _TUPLE_NAMES[len(parts) - 1]
        types, values = (", ".join(column) for column in zip(*parts, strict=True))
        return f"<X> {result}<{types}> {method} {{ return new {result}<>({values}); }}"

    members = [
        f"{name}({parameters}) {{ super({values}); {' '.join(f'this.{value} = {value};' for _, value in fields)} }}",
        f"static <{types}> {name}<{types}> with({parameters}) {{ return new {name}<>({values}); }}",
        f"{uniform} fromIterable(Iterable<X> items) {{ List<X> list = take(items, {size}); return with({taken}); }}",
        f"{uniform} fromCollection(Collection<X> items) {{ return fromIterable(items); }}",
        f"{uniform} fromArray(X[] items) {{ return fromIterable(Arrays.asList(items)); }}",
        derived("add(X value)", [*fields, ("X", "value")]),
    ]
    for index, (letter, value) in enumerate(fields):
        before, after = fields[:index], fields[index + 1 :]
        members += [
            f"{letter} getValue{index}() {{ return {value}; }}",
            derived(f"setAt{index}(X value)", [*before, ("X", "value"), *after]),
            derived(f"addAt{index}(X value)", [*before, ("X", "value"), *fields[index:]]),
            derived(f"removeFrom{index}()", before + after),
        ]
    lines = [f"private final {letter} {value};" for letter, value in fields]
    lines += [f"public {member}" for member in members if member]
    head = f"package org.javatuples;\nimport java.util.*;\npublic final class {name}<{types}> extends Tuple {{"
    return "\n".join([head, *lines, "}\n"])
