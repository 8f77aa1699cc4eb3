"""`jit`: trace once for each kind of call, compile, and from then on only pass addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from einloom._backends.device import Device, Prepared, Runnable
from einloom._backends.registry import find_device, first_device
from einloom._collector import collector_paused
from einloom._errors import ArgumentError, ShardingError
from einloom._forking import RenewedLock
from einloom._ir.builder import Watch, context, foreign_value
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.sharding import Sharding, shard_count
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.contraction import Precision
from einloom._storage.storage import Source, Storage
from einloom._tensor.tensor import Tensor, wrap
from einloom._tensor.values.operands import python_number, shape_error, to_array, weak
from einloom._tensor.values.precision import at_precision, current_precision
from einloom._transforms.static_arguments import refuse_unhashable, static_parameters
from einloom._transforms.static_keys import static_key
from einloom._transforms.tracing import (
    as_numbers,
    dynamic_bounds,
    leaf_tensor,
    make_dynamic,
    positions,
    require_callable,
    trace_values,
    with_arguments,
)
from einloom._trees import TreeNode, count_leaves, flatten_into, map_trees, rebuild

_MOST_REMEMBERED = 4096
_MOST_PROGRAMS = 256


def jit(
    f: Callable[..., Any],
    static_argnums: int | Iterable[int] = (),
    donate_argnums: int | Iterable[int] = (),
    dynamic: Mapping[str, int] | None = None,
    shard: Mapping[str, int] | None = None,
    device: str | None = None,
    *,
    static_argnames: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """Compile `f`. It is traced again only for new dtypes, shapes, names, structures or static arguments.

    Static arguments, given by number or by name, stay Python values, and may be passed by position or by keyword.
    Donated ones may be overwritten by the results, and raise if used again.
    `dynamic` gives named axes an upper bound, up to which every extent runs the same machine code.
    `shard` splits named axes over a number of workers. Results stay split, and are gathered when they are read.
    `device` is where it runs and leaves its results; by default, where the first resident tensor that it uses is.
    """
    require_callable("jit", f)
    static, static_names = static_parameters(f, static_argnums, static_argnames)
    donated, bounds = as_numbers("donate_argnums", donate_argnums), dynamic_bounds(dynamic)
    call = Jitted(f, static, donated, bounds, _sharding(shard, bounds), device, static_names).call

    @functools.wraps(f, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return call(args, kwargs, current_precision(), context.watch)[0]

    return jitted


def _sharding(shard: Mapping[str, int] | None, bounds: Mapping[str, int]) -> Sharding | None:
    if shard is None:
        return None
    if not isinstance(shard, Mapping) or not all(isinstance(name, str) for name in shard):
        raise ShardingError(f'shard must map axis names to a number of shards, as in {{"mlp": 2}}, not {shard!r}')
    counts = set(map(shard_count, shard.values()))
    if len(counts) > 1:
        raise ShardingError(f"shard={shard} splits its axes over the same workers, so the counts must be equal")
    if both := sorted(set(shard) & set(bounds)):
        raise ShardingError(f'the axis "{both[0]}" cannot be both dynamic and split; leave it out of one')
    return None if counts <= {1} else Sharding(counts.pop(), dict.fromkeys(shard, 1), checks_names=True)


class _LeafKind(NamedTuple):
    """What a program is specialised to, for one leaf. Interned, and hashed by its number on each call."""

    type: TensorType
    weak: bool


class _Seen(NamedTuple):
    kind: int
    extents: tuple[tuple[str, int], ...]  # of its dynamic axes
    type: TensorType  # kept alive, since its id is the key


class _Specialisation(NamedTuple):
    compiled: Runnable
    names: tuple[str, ...]  # of its symbols
    donated: list[int]
    result: TreeNode
    graph: Graph  # as it was traced


class Jitted:
    def __init__(
        self,
        function: Callable[..., Any],
        static: tuple[int, ...] = (),
        donated: tuple[int, ...] = (),
        bounds: Mapping[str, int] | None = None,
        sharding: Sharding | None = None,
        device: str | None = None,
        static_names: Mapping[str, int | None] | None = None,
    ) -> None:
        """`static_names` has the static parameters that can come by keyword, each with its position if it has one."""
        self._static_names = static_names or {}
        self._function, self._static, self._donated, self._bounds = function, static, donated, bounds or {}
        self._sharding, self._device, self._follows_arguments = sharding, find_device(device), device is None
        self._kinds: dict[_LeafKind, int] = {}
        self._seen: dict[Hashable, _Seen] = {}
        self._programs: dict[Hashable, _Specialisation] = {}
        self._lock = RenewedLock()

    def __call__(self, *args: Any) -> Any:
        return self.call(args, {}, current_precision(), context.watch)[0]

    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], precision: Precision = None, watch: Watch | None = None
    ) -> tuple[Any, Prepared | None]:
        """The result and, outside a trace, the call itself, which can run again on the very same memory.

        It is compiled at `precision`, not the caller's: the engine keeps its call and its cache for later callers.
        """
        static = self._static and positions("static_argnums", self._static, len(args))
        static_keywords: dict[str, Any] = {}
        traced_keywords = kwargs
        if named := self._static_names:
            static += tuple(i for i in named.values() if i is not None and i < len(args))
            static_keywords = {name: kwargs[name] for name in named if name in kwargs}
            traced_keywords = kwargs | dict.fromkeys(static_keywords)
        traced = tuple(with_arguments(args, static, [None] * len(static))) if static else args
        if context.builder is not None:
            tensors, keywords = map_trees(
                lambda leaf: leaf_tensor(leaf, "an argument of jit"), (traced, traced_keywords)
            )
            positional = with_arguments(tensors, static, [args[i] for i in static])
            result = self._function(*positional, **(keywords | static_keywords))
            return map_trees(lambda leaf: leaf_tensor(leaf, "the function's result"), result), None
        leaves: list[Any] = []
        statics = [args[i] for i in static] if static else []
        statics += static_keywords.values()
        of_args = flatten_into(traced, leaves, statics)
        structure = of_args, flatten_into(traced_keywords, leaves, statics) if kwargs else None
        sources, seen = self._inspect(leaves)
        device = first_device(sources) if self._follows_arguments else self._device
        of_statics = tuple(map(static_key, statics)) if statics else ()
        key = structure, tuple([leaf.kind for leaf in seen]), of_statics, device, precision
        try:
            program = self._programs.get(key)
        except TypeError as error:
            labels = {position: name for name, position in named.items()}
            given = [*[(labels.get(i, i), args[i]) for i in static], *static_keywords.items()]
            refuse_unhashable(dict(given), error)
        extents = self._extents(seen) if self._bounds else {}
        if program is None:
            with collector_paused(), device.compiling_for(sources), at_precision(precision):
                program = self._compile(key, args, sources, static, static_keywords, tuple(extents))
                call = _prepared(program, sources, extents, watch)
        else:
            call = _prepared(program, sources, extents, watch)
        for position in program.donated:
            if type(leaves[position]) is Tensor:
                leaves[position]._value.storage = leaves[position]._exact = None
        call.run()
        if watch is not None:
            binding = {Symbol(name, self._bounds[name]): extent for name, extent in extents.items()}
            watch.after_compiled(program.graph, binding, sources, call.results, at_once=False)
        return rebuild(program.result, map(Tensor, call.results)), call

    def _inspect(self, leaves: Sequence[Any]) -> tuple[list[Source], list[_Seen]]:
        """This is the hot path: a model passes hundreds of weights for every token."""
        sources: list[Source] = []
        seen, known = [], self._seen
        for leaf in leaves:
            if type(leaf) is Tensor and leaf._exact is None and (storage := leaf._value.storage) is not None:
                value = leaf._value
                sources.append(storage)
                seen.append(known.get(id(value.type)) or self._remember(id(value.type), value.type, weak=False))
                continue
            if isinstance(leaf, np.ndarray | np.generic):
                array, is_weak = to_array(leaf), False
            elif isinstance(leaf, int | float):
                array, is_weak = python_number(leaf), True
            else:
                tensor = leaf_tensor(leaf, "an argument of jit")
                value = tensor._exact or tensor._value
                if value.scope is not None:
                    raise foreign_value(value)
                sources.append(value.stored())
                seen.append(self._remember(None, value.type, tensor._exact is not None))
                continue
            key = array.dtype, array.shape, is_weak
            sources.append(array)
            seen.append(known.get(key) or self._remember(key, TensorType(array.dtype, array.shape), is_weak))
        return sources, seen

    def _remember(self, key: Hashable, type_: TensorType, weak: bool) -> _Seen:
        kind = _LeafKind(make_dynamic(type_, self._bounds), weak)
        axes = zip(type_.names or (), type_.shape)
        extents = tuple((name, size) for name, size in axes if name in self._bounds and isinstance(size, int))
        with self._lock:
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen.clear()
            seen = self._seen[key] = _Seen(self._kinds.setdefault(kind, len(self._kinds)), extents, type_)
        return seen

    def _extents(self, seen: Sequence[_Seen]) -> dict[str, int]:
        extents: dict[str, int] = {}
        for pairs in {leaf.extents for leaf in seen}:
            for name, size in pairs:
                if extents.setdefault(name, size) != size:
                    sizes = f"{min(size, extents[name])} and {max(size, extents[name])}"
                    raise shape_error(
                        f'jit: the dynamic axis "{name}" has extents {sizes} in one call; rename one of them'
                    )
        return extents

    def _compile(
        self,
        key: Any,
        args: Sequence[Any],
        sources: Sequence[Source],
        static: Sequence[int],
        static_keywords: Mapping[str, Any],
        dynamic: Sequence[str],
    ) -> _Specialisation:
        (of_args, of_kwargs), numbers, *_ = key
        donated = positions("donate_argnums", self._donated, len(args))
        if set(donated) & set(static):
            raise ArgumentError("jit: an argument cannot be both static and donated")
        owners = [i for i, node in enumerate(of_args[2]) for _ in range(count_leaves(node))]

        def function(values: list[Value]) -> Any:
            tensors = iter([wrap(weak(value)) if kind.weak else Tensor(value) for value, kind in zip(values, kinds)])
            positional = with_arguments(rebuild(of_args, tensors), static, [args[i] for i in static])
            keywords = rebuild(of_kwargs, tensors) if of_kwargs else {}
            return self._function(*positional, **{**keywords, **static_keywords})

        with self._lock:
            if key in self._programs:
                return self._programs[key]
            all_kinds = list(self._kinds)
            kinds = [all_kinds[number] for number in numbers]
            traced = trace_values(function, [kind.type for kind in kinds], self._sharding)
            if traced.captures:
                raise foreign_value(traced.captures[0])
            names = tuple(sorted(dynamic))
            leaves = [leaf for leaf, owner in enumerate(owners) if owner in donated]
            device = self._device
            if self._follows_arguments:
                device = first_device([*sources, *(value.storage for value in traced.graph.constants())])
            symbols = [Symbol(name, self._bounds[name]) for name in names]
            compiled = self._compile_graph(traced.graph, symbols, leaves, device)
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            program = self._programs[key] = _Specialisation(
                compiled, names, leaves, traced.structure._node, traced.graph
            )
            return program

    def _compile_graph(self, graph: Graph, symbols: list[Symbol], donated: list[int], device: Device) -> Runnable:
        if self._sharding is None:
            return device.compile(graph, symbols, donated)
        from einloom._distributed.sharded import ShardedProgram  # it loads the compiler, which eager code does without

        return ShardedProgram(device, graph, symbols, donated, self._sharding)


def _prepared(
    program: _Specialisation, sources: Sequence[Source], extents: Mapping[str, int], watch: Watch | None
) -> Prepared:
    if watch is not None:  # which may need the arguments again
        for source in map(sources.__getitem__, program.donated):
            if isinstance(source, Storage):
                source.mark_shared()
    if program.donated and len(set(map(id, sources))) < len(sources):
        _share_repeated(sources)
    return program.compiled.prepare(sources, tuple(map(extents.__getitem__, program.names)) if extents else ())


def _share_repeated(sources: Sequence[Source]) -> None:
    """A tensor that is passed twice cannot be overwritten through either argument."""
    passed = set()
    for source in sources:
        if id(source) in passed and isinstance(source, Storage):
            source.mark_shared()
        passed.add(id(source))
