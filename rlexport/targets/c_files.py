"""A policy as a C99 source and its header, with a program that tests them against the probes."""

import json
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from rlexport.errors import Error, brief
from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Box, Leaf, Space, leaves, tensor_dtype
from rlexport.formats.spec import PROBES_FILE, WEIGHTS_FILE, GraphName, Tensor
from rlexport.runtime.engines.in_c.compiler import compile_c
from rlexport.runtime.engines.in_c.functions import BAD_INPUT, workspace_name
from rlexport.runtime.engines.in_c.source import policy_source
from rlexport.runtime.engines.in_c.syntax import (
    DTYPES,
    TYPES,
    comment,
    constant_array,
    indented,
    literals,
    paragraph,
)
from rlexport.runtime.inputs import whole_range
from rlexport.runtime.probes import TOLERANCE
from rlexport.storage.stores import Place
from rlexport.targets.files import staged_files

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_NOT_FINITE = 2
_PARAMETERS = {
    "act": "~state *state,\n    ~decision *decision",
    "explore": "const float *noise, ~state *state,\n    ~decision *decision",
    "value": "const ~state *state,\n    float *value",
}
_SIGNATURES = {
    name: f"int ~{name}(const ~observation *observation, float reward, {own}, ~workspace *workspace)"
    for name, own in _PARAMETERS.items()
}
_PURPOSES = {
    "act": "Choose the greedy action, and advance the state.",
    "explore": "Sample an action, and advance the state. `noise` holds ^NOISE_SIZE fresh uniform numbers in [0, 1).",
    "value": "Estimate the value. Call it before the step that advances this state.",
}


class CExport(NamedTuple):
    files: Sequence[Place]  # The source, the header and the self-test.
    untested: Error | None  # Why the self-test was not run.


def export_c(
    bundle: Bundle,
    output: Place,
    *,
    prefix: str | None = None,
    graph: GraphName | None = None,
    overwrite: bool = False,
) -> CExport:
    """Write NAME.c, NAME.h and NAME_test.c, once the self-test has passed. The output is NAME.c, or their folder."""
    is_file = Path(output.name).suffix.lower() in (".c", ".h") and bool(output.parents)
    folder, stem = (output.parents[0], Path(output.name).stem) if is_file else (output, _as_name(output.name))
    if not re.fullmatch(r"[\w .+-]+", stem, re.ASCII):  # It stands in an #include.
        raise Error("bad-argument", f"Name the C file in ASCII letters and digits, not {brief(output.name)}.")
    if prefix is not None and not _NAME.fullmatch(prefix.removesuffix("_")):
        raise Error("bad-argument", f"--prefix takes a C name such as walker_2, not {brief(prefix)}.")
    if prefix and not is_file:
        stem = _as_name(prefix)
    if graph:
        bundle = replace(bundle, graphs={name: bundle.graph(name) for name in dict.fromkeys(("act", graph))})
    names = [f"{stem}.c", f"{stem}.h", f"{stem}_test.c"]
    files, staged = staged_files(folder, names, overwrite)
    writer = _Writer(bundle, _as_name(prefix or stem), names[1])
    texts = [writer.source(), writer.header(), writer.self_test()]
    untested = _run_self_test(dict(zip(names, texts, strict=True)))
    with staged as stages:
        for stage, text in zip(stages, texts, strict=True):
            stage.write_bytes(text.encode("ascii"))
    return CExport(files, untested)


def _as_name(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    return name if _NAME.fullmatch(name) else f"policy_{name}".rstrip("_")


def _run_self_test(texts: dict[str, str]) -> Error | None:
    with tempfile.TemporaryDirectory(prefix="rlexport-") as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text)
        program = Path(folder, "self-test")
        try:
            compile_c(program, *(Path(folder, name) for name in texts if name.endswith(".c")))
            done = subprocess.run([program], capture_output=True, text=True)
        except Error as error:
            if error.code != "needs-extra":
                raise
            return error
        except OSError as error:  # As with a cross-compiler in CC.
            return Error("unsupported", f"The compiled program can't run here: {error.strerror}.")
    if done.returncode:
        raise Error("mismatch", f"The C code does not give the probes' answers: {brief(done.stdout, 300)}.")
    return None


class _Field(NamedTuple):
    name: str
    tensor: Tensor
    note: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape)


def _fields(stem: str, tensors: Sequence[Tensor], notes: Sequence[str]) -> list[_Field]:
    """Fields go by position, since a checkpoint's names must not become code."""
    return [
        _Field(f"{stem}_{at}" if len(tensors) > 1 else stem, tensor, note)
        for at, (tensor, note) in enumerate(zip(tensors, notes, strict=True))
    ]


def _struct(name: str, fields: Sequence[_Field], *more: str) -> str:
    lines = [
        f"{TYPES[field.tensor.dtype]} {field.name}[{field.size or 1}]; {comment(field.note)}"
        for field in fields
    ]
    return f"typedef struct {{\n{indented(chr(10).join([*lines, *more]) or 'char unused;')}\n}} ~{name};\n"


def _size(parts: Sequence[tuple[str, int]]) -> int:
    """Return a struct's size, given each member's C type and count, where a number is aligned to its own size."""
    size = 0
    for kind, count in parts:
        size += -size % DTYPES[kind].itemsize + count * DTYPES[kind].itemsize
    return size + -size % max((DTYPES[kind].itemsize for kind, _ in parts), default=1) or 1


class _Writer:
    """In its texts, `~` stands for the prefix and `^` for the prefix in capitals. No comment holds either."""

    def __init__(self, bundle: Bundle, prefix: str, header_name: str) -> None:
        self._bundle, self._prefix, self._header_name = bundle, prefix, header_name
        self._source, policy = policy_source(bundle), bundle.policy
        self._graphs = {name: policy.graphs[name] for name in bundle.graphs}
        tensors = {
            item.name: item for graph in self._graphs.values() for item in (*graph.inputs, *graph.outputs)
        }
        self._leaves = [leaf for _, leaf in leaves(policy.observation_space)]
        self._observation = _fields(
            "values", *self._described("observation", policy.observation_space, tensors)
        )
        self._action = _fields("action", *self._described("action", policy.action_space, tensors))
        self._state = _fields(
            "memory", policy.state, [f"{item.name}, {list(item.shape)}" for item in policy.state]
        )
        self._dist_inputs = _Field(
            "dist_inputs", tensors["dist_inputs"], f"Of the distribution: {policy.distribution}"
        )
        self._noise_size = math.prod(tensors["noise"].shape) if "noise" in tensors else 0
        self._workspace: dict[str, int] = {}
        for signature in self._source.signatures.values():
            for kind, size in signature.workspace.items():
                self._workspace[kind] = max(size, self._workspace.get(kind, 0))
        # For each of the graphs' tensors: where it lies during a call, and the type and size that it has there.
        self._places = {
            "reward": ("&reward", "float32", 1),
            "noise": ("noise", "float32", self._noise_size),
            "logp": ("&decision->logp", "float32", 1),
            "value": ("value", "float32", 1),
        }
        for start, owner, fields in [
            ("", "observation->", self._observation),
            ("", "decision->", [*self._action, self._dist_inputs]),
            ("", "state->", self._state),
            ("next_", "workspace->next.", self._state),
        ]:
            self._places |= {
                start + field.tensor.name: (owner + field.name, field.tensor.dtype, field.size)
                for field in fields
            }

    def header(self) -> str:
        bundle, policy = self._bundle, self._bundle.policy
        reward = (
            "what the previous action earned. The first step ignores it"
            if policy.uses_reward
            else "ignored by this policy"
        )
        wrappers = [
            f"The observation is that of these wrappers: {', '.join(item.name for item in policy.env_wrappers)}."
        ]
        about = [
            f"The policy {json.dumps(bundle.policy_id)} of the artifact {bundle.spec.id}, written by rlexport.",
            "The environment's observation goes in, and the action for it comes out. Arrays are flat and row-major.",
            *(wrappers if policy.env_wrappers else []),
            *(f"Assumed at conversion: {item.message}" for item in policy.assumptions),
            "",
            "It uses no heap and no global state, and little stack. Its memory, in bytes:",
            *(f"{size:>12,} {name}" for name, size in self._memory()),
        ]
        workspace = [f"{kind} {workspace_name(kind)}[{size}];" for kind, size in self._workspace.items()]
        parts = [
            "\n".join(comment(line) if line.startswith(" ") else paragraph(line) for line in about) + "\n",
            "#ifndef ^POLICY_H\n#define ^POLICY_H\n\n#include <stddef.h>\n#include <stdint.h>\n",
            '#ifdef __cplusplus\nextern "C" {\n#endif\n',
            f"/* What the functions return. After a fault the state is unchanged, and the results mean nothing. */\n"
            f"enum {{\n    ^OK = 0,\n"
            f"    ^BAD_INPUT = {BAD_INPUT}, /* An input is not finite or in range, or the state was not reset. */\n"
            f"    ^NOT_FINITE = {_NOT_FINITE} /* The network gave NaN or infinity. */\n}};\n",
            *([f"#define ^NOISE_SIZE {self._noise_size}\n"] if self._noise_size else []),
            _struct("observation", self._observation),
            _struct(
                "decision",
                [*self._action, self._dist_inputs],
                "float logp; /* When exploring. Otherwise 0. */",
            ),
            "/* What one episode remembers. It may be copied. */\n"
            + _struct("state", self._state, "int32_t phase; /* 1 after a reset, and 2 after a step. */"),
            "/* Scratch memory, for one call at a time. It need not be cleared. */\n"
            + _struct("workspace", [], *workspace, "~state next;"),
            "/* For callers in other languages. Both must be aligned to 8 bytes. */\n"
            "size_t ~state_size(void);\nsize_t ~workspace_size(void);\n",
            "/* Begin an episode. */\nvoid ~reset(~state *state);\n",
            f"/* In each of these, `reward` is {reward}. */\n",
            *(f"/* {_PURPOSES[name]} */\n{_SIGNATURES[name]};\n" for name in self._graphs),
            "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
        ]
        return self._prefixed("\n".join(parts))

    def source(self) -> str:
        weights = decode_tensors(self._bundle.weights, WEIGHTS_FILE) if self._state else {}
        reset, arrays = ["memset(state, 0, sizeof *state);", "state->phase = 1;"], []
        for field in self._state:
            if (initial := weights[f"initial_{field.tensor.name}"]).any():
                arrays.append(
                    constant_array(
                        f"initial_{field.name}",
                        np.broadcast_to(initial, field.tensor.shape).astype(field.tensor.dtype),
                    )
                )
                reset.append(
                    f"memcpy(state->{field.name}, initial_{field.name}, sizeof state->{field.name});"
                )
        parts = [
            *arrays,
            _function(
                "static int is_valid(const ~observation *observation)", *self._input_checks(), "return 1;"
            ),
            _function("static int is_usable(const ~decision *decision)", *self._output_checks()),
            *(
                f"size_t ~{name}_size(void) {{ return sizeof(~{name}); }}\n"
                for name in ("state", "workspace")
            ),
            _function("void ~reset(~state *state)", *reset),
            *(_function(_SIGNATURES[name], *self._call(name)) for name in self._graphs),
        ]
        top = f'{comment("Written by rlexport. The header says how to call it.")}\n#include "{self._header_name}"\n'
        return "\n".join([top, self._source.text(), self._prefixed("\n".join(parts))])

    def self_test(self) -> str:
        probes = decode_tensors(self._bundle.probes, PROBES_FILE)
        arrays: dict[str, tuple[str, Array]] = {}
        steps: list[str] = []

        def row_of(key: str, values: Array) -> str:
            name, _ = arrays.setdefault(key, (f"probe_{len(arrays)}", values))
            return f"{name} + row * {values[0].size}"

        for name, graph in self._graphs.items():
            steps += ["", "~reset(state);", "state->phase = 2;"]
            for item in graph.inputs:
                given = row_of(item.name, probes[f"input/{item.name}"])
                size = math.prod(item.shape) * np.dtype(item.dtype).itemsize
                steps.append(f"memcpy({self._places[item.name][0]}, {given}, {size});")
            between = {
                "act": "state, decision",
                "explore": "noise, state, decision",
                "value": "state, value",
            }[name]
            steps.append(
                f'expect(~{name}(observation, reward, {between}, workspace) == ^OK, "{name}", "status", row);'
            )
            for item in graph.outputs:
                place = self._places[item.name][0].replace("workspace->next.", "state->")
                expected = row_of(f"{name}/{item.name}", probes[f"{name}/{item.name}"])
                size = math.prod(item.shape)
                same = (
                    f"close_{TYPES[item.dtype]}({place}, {expected}, {size})"
                    if "float" in item.dtype
                    else f"!memcmp({place}, {expected}, {size} * sizeof({TYPES[item.dtype]}))"
                )
                steps.append(f'expect({same}, "{name}", "{place.lstrip("&")}", row);')
        body = "\n".join(steps[1:])
        main = _function(
            "int main(void)",
            *(f"static ~{name} {name}[1];" for name in ("observation", "decision", "state", "workspace")),
            "float reward = 0;",
            *([f"static float noise[{self._noise_size}];"] if self._noise_size else []),
            *(["float value[1];"] if "value" in self._graphs else []),
            f"for (int row = 0; row < {len(probes['act/dist_inputs'])}; row++) {{\n{indented(body)}\n}}",
            'puts(failures ? "The self-test failed." : "The self-test passed.");',
            "return failures != 0;",
        )
        closeness = [_CLOSE.replace("@", kind) for kind in ("float", "double") if f"close_{kind}(" in body]
        top = _TEST_TOP.replace("HEADER", self._header_name)
        return "\n".join(
            [top, *(constant_array(*item) for item in arrays.values()), *closeness, self._prefixed(main)]
        )

    def _described(
        self, root: str, space: Space, tensors: dict[str, Tensor]
    ) -> tuple[list[Tensor], list[str]]:
        found, notes = [], []
        for path, leaf in leaves(space):
            name = tensor_name(root, path)
            # No graph has a leaf that the policy ignores.
            found.append(tensors.get(name) or Tensor(name, cast(Any, tensor_dtype(leaf)), leaf.shape))
            notes.append(f"{root}{''.join(f'[{json.dumps(key)}]' for key in path)}: {leaf}")
        return found, notes

    def _memory(self) -> Iterator[tuple[str, int]]:
        def parts(fields: Sequence[_Field]) -> list[tuple[str, int]]:
            return [(TYPES[field.tensor.dtype], field.size or 1) for field in fields]

        state = _size([*parts(self._state), ("int32_t", 1)])
        yield "of constants, which can stay in flash", self._source.constants.bytes
        yield "for an observation", _size(parts(self._observation))
        yield "for a decision", _size([*parts([*self._action, self._dist_inputs]), ("float", 1)])
        yield "for each episode's state", state
        widest = max([4, *(np.dtype(field.tensor.dtype).itemsize for field in self._state)])
        yield "for a workspace", _size([*self._workspace.items(), (f"int{8 * widest}_t", state // widest)])

    def _input_checks(self) -> Iterator[str]:
        yield "(void)observation;"
        for field, leaf in zip(self._observation, self._leaves, strict=True):
            if "float" in field.tensor.dtype:
                yield _each(field.size, f"if (!isfinite(observation->{field.name}[i])) return 0;")
            elif not (isinstance(leaf, Box) and leaf.dtype == field.tensor.dtype):
                yield from _range_checks(field, leaf)

    def _output_checks(self) -> Iterator[str]:
        yield "int has_choice = 0; /* Minus infinity is how a model masks an action. */"
        yield (
            f"for (long i = 0; i < {self._dist_inputs.size}; i++) {{\n"
            "    if (!(decision->dist_inputs[i] < INFINITY)) return 0;\n"
            "    has_choice |= decision->dist_inputs[i] > -INFINITY;\n}"
        )
        for field in self._action:
            if "float" in field.tensor.dtype:
                yield _each(field.size, f"if (!isfinite(decision->{field.name}[i])) return 0;")
        yield "return has_choice;"

    def _call(self, name: GraphName) -> Iterator[str]:
        graph, signature = self._graphs[name], self._source.signatures[name]
        arguments = []
        for item in (*graph.inputs, *graph.outputs):
            place, *held = self._places.get(item.name, ("",))
            if held != [item.dtype, math.prod(item.shape)]:
                raise Error("corrupt", f"The artifact's graphs don't agree on {brief(item.name)}.")
            arguments.append(place)
        arguments += [f"workspace->{workspace_name(kind)}" for kind in signature.workspace]
        yield "if (state->phase != 1 && state->phase != 2) return ^BAD_INPUT;"
        yield "if (state->phase == 1) reward = 0;" if "&reward" in arguments else "(void)reward;"
        yield (
            "if (!is_valid(observation)"
            + (" || !isfinite(reward)" if "&reward" in arguments else "")
            + ") return ^BAD_INPUT;"
        )
        if name == "explore":
            yield _each(self._noise_size, "if (!(noise[i] >= 0 && noise[i] <= 1)) return ^BAD_INPUT;")
        listed = indented(indented(",\n".join(arguments)))
        yield f"if ({signature.name}(\n{listed}))\n    return ^BAD_INPUT;"
        if name == "value":
            yield "(void)workspace;\nreturn isfinite(*value) ? ^OK : ^NOT_FINITE;"
            return
        if name == "act":
            yield "decision->logp = 0;"
        yield "if (!is_usable(decision)) return ^NOT_FINITE;"
        yield "workspace->next.phase = 2;\n*state = workspace->next;\nreturn ^OK;"

    def _prefixed(self, text: str) -> str:
        return text.replace("~", f"{self._prefix}_").replace("^", f"{self._prefix.upper()}_")


def _range_checks(field: _Field, leaf: Leaf) -> Iterator[str]:
    """Hold whole numbers to what `load` accepts. Each run of equal limits is one loop."""
    limits = zip(
        *(np.broadcast_to(side, field.tensor.shape).ravel().tolist() for side in whole_range(leaf)),
        strict=True,
    )
    element, start = f"observation->{field.name}[i]", 0
    for (low, high), run in groupby(limits):
        end = start + len(list(run))
        least, most = literals(np.array([low, high]))
        yield _each(end, f"if ({element} < {least} || {element} > {most}) return 0;", start)
        start = end


def _each(end: int, statement: str, start: int = 0) -> str:
    return f"for (long i = {start}; i < {end}; i++)\n{indented(statement)}"


def _function(head: str, *statements: str) -> str:
    return f"{head}\n{{\n{indented(chr(10).join(statements))}\n}}\n"


_TEST_TOP = """\
/* Written by rlexport. It replays inputs that were recorded at conversion, and exits with 0 if the answers agree. */
/* Run it once with your compiler, your flags and your processor. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "HEADER"

static int failures;

static void expect(int holds, const char *function, const char *what, int row)
{
    if (!holds) printf("%s gives another %s for probe %d.\\n", function, what, row);
    failures += !holds;
}
"""
# The same rule as `row_differences`.
_CLOSE = f"""\
/* Whether they differ by at most {TOLERANCE}, relative to the larger of 1 and the largest number that is not masked. */
static int close_@(const @ *found, const @ *expected, long count)
{{
    double scale = 1;
    for (long i = 0; i < count; i++)
        if (fabs((double)expected[i]) < 1e6) scale = fmax(scale, fabs((double)expected[i]));
    for (long i = 0; i < count; i++) {{
        const double a = (double)found[i], b = (double)expected[i];
        if (a != b && !(fabs(a - b) / fmax(scale, fabs(b)) <= {TOLERANCE})) return 0;
    }}
    return 1;
}}
"""
