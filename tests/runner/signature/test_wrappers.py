"""Tensor subclasses that flatten, as state, as arguments and as results."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing

import unigraph as ug
from twins import as_eager, falls_back, replays

aten = torch.ops.aten


@dataclasses.dataclass
class Format:
    shift: float = 0.0


class Settings(dict):
    shift = property(lambda self: self["shift"])


class Opaque(torch.Tensor):
    """Stands for `codes * scale + format.shift`, and does not flatten."""

    def __new__(cls, codes, scale, format):
        place = {"dtype": scale.dtype, "device": codes.device, "strides": codes.stride()}
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, **place)

    def __init__(self, codes, scale, format):
        self.codes, self.scale, self.format = codes, scale, format

    def __repr__(self):
        return f"{type(self).__name__}({self.codes.tolist()})"

    def plain(self):
        return plain(self.codes) * self.scale + self.format.shift

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        first, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.t.default):
            made = cls(func(first.codes), first.scale, first.format)
            return return_and_correct_aliasing(func, args, kwargs, made)
        if func is aten.neg.default:
            return cls(first.codes, -first.scale, dataclasses.replace(first.format))
        if func is aten.mul_.Tensor:
            first.scale.mul_(args[1])
            return first
        return func(*map(plain, args), **kwargs)


class Quantised(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scale"], self.format

    @staticmethod
    def __tensor_unflatten__(inner, format, shape, strides):
        return Quantised(inner["codes"], inner["scale"], format)


def plain(value):
    return value.plain() if isinstance(value, Opaque) else value


def quantised(rand, kind=Quantised, shift=0.0):
    return kind((rand(4, 4) * 20).to(torch.int8), rand(1), Format(shift))


def quantised_layer(rand, kind=Quantised):
    layer = nn.Linear(4, 4).to(rand(1).device).requires_grad_(False)
    layer.weight = nn.Parameter(quantised(rand, kind), requires_grad=False)
    return layer


def swap(layer, rand):
    torch.utils.swap_tensors(layer.weight, nn.Parameter(quantised(rand), requires_grad=False))


CHANGES = {
    "inner tensor": lambda layer, rand: setattr(layer.weight, "scale", rand(1)),
    "inner data": lambda layer, rand: setattr(layer.weight.scale, "data", rand(1)),
    "inner values": lambda layer, rand: layer.weight.codes.add_(1),
    "metadata": lambda layer, rand: setattr(layer.weight, "format", Format(1.0)),
    "field": lambda layer, rand: setattr(layer.weight.format, "shift", 2.0),
    "in place": lambda layer, rand: layer.weight.mul_(2),
    "swap": swap,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_changes(rand, change):
    def program(wrap):
        fast = wrap(layer := quantised_layer(rand))
        yield [fast(rand(2, 4)) for _ in range(4)]
        CHANGES[change](layer, rand)
        yield [fast(rand(2, 4)) for _ in range(4)]

    as_eager(program, replays=6)


@pytest.mark.parametrize("mode", ["inference", "autocast"])
def test_a_weight_under_a_mode(rand, mode):
    def program(wrap):
        weight = quantised(rand)
        fast = wrap(lambda x: (F.linear(x, weight), torch.linalg.multi_dot([x, x.T, x]) @ weight))
        device = weight.device.type
        with torch.inference_mode() if mode == "inference" else torch.autocast(device):
            yield [fast(rand(2, 4)) for _ in range(4)]

    as_eager(program, replays=3)


class Chained(Quantised):
    """Multiplies with a composite operator, whose parts autocast would cast if it were on."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return torch.linalg.matrix_power(args[0].plain(), 3)


def test_autocast_is_off_inside_a_subclass(rand):
    def program(wrap):
        weight = quantised(rand, Chained)
        fast = wrap(lambda x: weight.sin() + x)
        with torch.autocast(weight.device.type):
            yield [fast(rand(4)) for _ in range(4)]

    as_eager(program, replays=3)


@replays(9)
def test_arguments_and_results(wrap, rand):
    fast = wrap(lambda q, x: (-q, (-q).t(), x @ q, q))
    for shift in (0.0, 1.0, 0.0):
        for _ in range(4):
            given = quantised(rand, shift=shift)
            negated, turned, product, same = fast(given, rand(4))
            given.codes.add_(1)
            given.format.shift = 0.0 + shift
            yield negated.plain(), turned.plain(), product, same is given
            yield type(negated) is Quantised, negated.codes is given.codes, turned.stride()


@pytest.mark.parametrize("base", ["argument", "state", "result"])
def test_a_result_that_views_a_wrapper_counts_its_writes(rand, base):
    def program(wrap):
        weight = quantised(rand)

        def function(q):
            viewed = {"argument": q, "state": weight, "result": -q}[base]
            return viewed, viewed.t()

        fast = wrap(function)
        for _ in range(4):
            viewed, view = fast(quantised(rand))
            view.mul_(2)
            yield viewed.plain(), viewed._version, view._base is viewed

    with pytest.warns(ug.UnigraphWarning, match="is a view that ties an array subclass"):
        as_eager(program, replays=0)


@pytest.mark.parametrize("owner", ["argument", "state", "result"])
@pytest.mark.parametrize("new", [Format, SimpleNamespace, Settings])
def test_a_result_that_shares_metadata_sees_it_change(rand, owner, new):
    def program(wrap):
        weight = Quantised(rand(4, 4), rand(1), new(shift=0.0))

        def function(q):
            other = {"argument": q, "state": weight}.get(owner)
            format = new(shift=0.0) if other is None else other.format
            other = Quantised(q.codes + 1, q.scale, format) if other is None else other
            return other, Quantised(q.codes * 2, q.scale, format)

        fast = wrap(function)
        for _ in range(4):
            other, result = fast(Quantised(rand(4, 4), rand(1), new(shift=0.0)))
            other.format.__init__(shift=1.0)
            yield result.plain()
            other.format.__init__(shift=0.0)

    with pytest.warns(ug.UnigraphWarning, match="shares metadata that can change"):
        as_eager(program, replays=0)


@replays(3)
def test_a_result_shares_frozen_metadata(wrap, rand):
    format = dataclasses.make_dataclass("Fixed", ["shift"], frozen=True)(1.0)
    fast = wrap(lambda q: Quantised(q.codes * 2, q.scale, q.format))
    yield [fast(Quantised(rand(4, 4), rand(1), format)).plain() for _ in range(4)]


@replays(3)
def test_metadata_of_an_old_argument_changes(wrap, rand):
    fast, given = wrap(lambda q: -q), [quantised(rand) for _ in range(5)]
    for each in given:
        yield fast(each).plain()
        each.format.shift = 3.0


@replays(3)
def test_a_wrapper_in_a_wrapper(wrap, rand):
    fast = wrap(lambda q, again: [-q, q is again, again.codes])
    for _ in range(4):
        given = Quantised(quantised(rand), rand(1), Format())
        negated, is_same, inner = fast(given, given)
        yield negated.plain(), is_same, inner is given.codes is negated.codes


@replays(3)
def test_writes_in_place(wrap, rand):
    weight = quantised(rand)
    fast = wrap(lambda q: (q.mul_(2), weight.mul_(0.5)))
    for _ in range(4):
        given, before = quantised(rand), weight._version
        first, second = fast(given)
        yield first is given, second is weight, given.plain(), weight.plain()
        yield given._version, weight._version > before


@replays(4)
def test_an_argument_shares_with_the_state(wrap, rand):
    weight = quantised(rand)
    fast = wrap(lambda q: (weight.mul_(1.5) + 0, q + 0, q is weight))
    for given in (quantised(rand), weight, weight.t()):
        yield [fast(given) for _ in range(4)]


@replays(4)
def test_metadata_is_told_by_identity(wrap, rand):
    usual, first, second = Format(), quantised(rand), quantised(rand)
    fast = wrap(lambda a, b: (a + b, a.format is usual, a.format is b.format))
    for first.format, second.format in (Format(), Format()), (usual, Format()), (Format(),) * 2:
        yield [fast(first, second) for _ in range(4)]


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
def test_a_changing_number_in_the_metadata(rand):
    def program(wrap):
        fast = wrap(lambda q, shift: Quantised(q.codes, q.scale * shift, Format(shift)))
        yield [fast(quantised(rand), each / 2).plain() for each in range(12)]

    as_eager(program, replays=None)


class Picky(Quantised):
    """Treats a number in another way than a tensor, and has an `item` of its own."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default:
            return args[0].plain().sum().item() + 1
        return args[0].plain() * args[1] + torch.is_tensor(args[1])


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
@pytest.mark.parametrize("way", ["product", "in place", "item"])
def test_changing_numbers_meet_a_subclass(rand, way):
    def program(wrap):
        weight, picky, single = quantised(rand), quantised(rand, Picky), quantised(rand, Picky)
        single = Picky(single.codes[0, 0], single.scale, Format())
        ways = {
            "product": lambda x, number: picky * number + x,
            "in place": lambda x, number: x @ weight.mul_(number),
            "item": lambda x, number: x * single.item(),
        }
        fast = wrap(ways[way])
        for call in range(12):
            single.scale.add_(1)
            yield fast(rand(4), 1 + call / 8)

    as_eager(program, replays=None)


@pytest.mark.paths("native")
def test_weights_keep_the_native_launcher(rand):
    fast = ug.graphed(quantised_layer(rand))
    for _ in range(6):
        fast(rand(2, 4))
    assert fast.stats().native_replays >= 3


@pytest.mark.paths("native")
def test_explain(rand):
    weight, given = quantised(rand), quantised(rand)
    before = weight.plain(), given.plain()
    assert "aten::mm" in ug.explain(lambda q: q.mul_(2) @ weight.mul_(2), given).trace
    torch.testing.assert_close((weight.plain(), given.plain()), before, rtol=0, atol=0)


@pytest.mark.paths("native")
def test_a_capture_by_hand(rand):
    weight, x, graph = quantised(rand), rand(4), ug.CUDAGraph()
    x @ weight
    with ug.graph(graph):
        result = x @ weight
    weight.mul_(2)
    graph.replay()
    assert torch.equal(result, x @ weight)


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
def test_buckets_leave_inner_arrays_alone(rand):
    def program(wrap):
        fast = wrap(lambda q, x: x + q.sum())
        yield [fast(quantised(rand), rand(rows)) for rows in (3, 5) * 4]

    as_eager(program, replays=None, buckets=ug.Buckets([8]))


@replays(5)
def test_a_static_argument(wrap, rand):
    fast, given = wrap(lambda q, x: x @ q, static="q"), quantised(rand)
    given.note = object()
    for _ in range(2):
        yield [fast(given, rand(4)) for _ in range(4)]
        given.scale = rand(1)


@replays(3)
def test_a_step_beside_a_frozen_weight(wrap, rand):
    layer, adapter = quantised_layer(rand), rand(4, 4).requires_grad_()
    optimizer = torch.optim.SGD([adapter], 0.01)

    def step(x):
        optimizer.zero_grad()
        layer(x @ adapter).tanh().sum().backward()
        optimizer.step()

    fast = wrap(step)
    for _ in range(6):
        fast(rand(2, 4))
        yield adapter, adapter.grad


@pytest.mark.parametrize("options", [{"verify": 1}, {"outputs": "borrowed"}, {"warmup": 0}])
def test_options(rand, options):
    def program(wrap):
        weight = quantised(rand)
        fast = wrap(lambda q: (-q, (q @ weight).sin() + 1))
        for _ in range(4):
            yield list(map(plain, fast(quantised(rand))))

    as_eager(program, replays=2, **options)


@replays(6)
def test_sizes_change(wrap, rand):
    fast = wrap(quantised_layer(rand))
    yield [fast(rand(rows, 4)) for rows in [*range(1, 7)] * 3]


@falls_back("does not flatten|way to flatten")
def test_a_weight_that_does_not_flatten(wrap, rand):
    layer = quantised_layer(rand, Opaque)
    fast = wrap(lambda x: F.linear(x, layer.weight))
    yield [fast(rand(2, 4)) for _ in range(4)]


@falls_back("does not flatten")
def test_an_argument_that_does_not_flatten(wrap, rand):
    fast = wrap(lambda q: q + 1)
    yield [fast(quantised(rand, Opaque)) for _ in range(4)]


@falls_back("attributes that a rebuilt one would lack")
def test_an_argument_with_another_attribute(wrap, rand):
    fast = wrap(lambda q: q + getattr(q, "extra", 0))
    for _ in range(4):
        given = quantised(rand)
        given.extra = 1
        yield fast(given)


@falls_back("attributes that a rebuilt one would lack")
def test_a_result_with_another_attribute(wrap, rand):
    def function(q):
        result = -q
        result.extra = 1
        return result

    fast = wrap(function)
    yield [fast(quantised(rand)).extra for _ in range(4)]


@pytest.mark.parametrize("edit", ["inner", "field"])
def test_an_argument_is_edited(rand, edit):
    def function(q):
        setattr(*((q, "scale", q.scale + 1) if edit == "inner" else (q.format, "shift", 1.0)))

    def program(wrap):
        fast = wrap(function)
        for _ in range(6):
            fast(given := quantised(rand))
            yield given.plain()

    with pytest.warns(ug.UnigraphWarning, match="other metadata or inner arrays"):
        as_eager(program, replays=0)


@falls_back("torch._print")
def test_a_capture_fails_while_a_weight_is_frozen(wrap, rand):
    weight = quantised(rand).requires_grad_()

    def function(x):
        result = x @ weight.requires_grad_(False)
        torch._print("")
        weight.requires_grad_()
        return result

    fast = wrap(function)
    yield [(fast(rand(4)), weight.requires_grad) for _ in range(4)]


@falls_back("gradients through an array subclass")
def test_a_separate_backward(wrap, rand):
    weight = quantised(rand)
    fast = wrap(lambda x: x @ weight)
    for _ in range(4):
        fast(x := rand(2, 4).requires_grad_()).sum().backward()
        yield x.grad


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
@pytest.mark.parametrize("way", ["given", "returned", "printed", "reached", "branch"])
def test_beside_breaks(rand, way, capsys):
    def program(wrap):
        weight = quantised(rand)
        ways = {
            "given": ug.eager(lambda q: q.mul_(2) + 0),
            "returned": lambda q: ug.eager(lambda x: Quantised(weight.codes, x, Format()))(q.scale),
            "printed": lambda q: print(-q) or q,
            "reached": lambda q: ug.eager(lambda: weight.mul_(2) + 0)(),
            "branch": lambda q: q.mul_(2) if q.sum() > 0 else q,
        }
        fast = wrap(lambda q: ways[way](q) @ weight)
        for _ in range(8):
            yield fast(given := quantised(rand)), given.plain()
        yield capsys.readouterr().out

    as_eager(program, replays=None)


# Jagged nested tensors

SPLITS = [(0, 2, 5, 9), (0, 4, 5, 9), (0, 1, 6, 9), (0, 3, 7, 9), (0, 2, 4, 9)]


def jagged(rand, split, **lengths):
    values = rand(9, 4)
    offsets = torch.tensor(split, device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, **lengths)


@replays(4)
def test_other_offsets(wrap, rand):
    layer = nn.Linear(4, 4).to(rand(1).device)
    fast = wrap(lambda x: F.layer_norm(layer(x).relu() + x, (4,)))
    for split in SPLITS:
        with torch.no_grad():
            result = fast(given := jagged(rand, split))
        yield result.unbind(), (result + given).values(), result.shape == given.shape


@replays(4)
def test_a_nested_tensor_is_made_inside(wrap, rand):
    def function(values, offsets):
        made = torch.nested.nested_tensor_from_jagged(values * 2, offsets + 0, max_seqlen=6)
        return made, made.sum(1)

    fast = wrap(function)
    for split in SPLITS:
        given = jagged(rand, split)
        made, sums = fast(given.values(), given.offsets())
        yield made.unbind(), sums, made.to_padded_tensor(0.0)


@replays(8)
def test_cached_lengths(wrap, rand):
    fast = wrap(lambda x: (x * 2).to_padded_tensor(0.0))
    for longest in (5, 6, None):
        yield [fast(jagged(rand, split, max_seqlen=longest)) for split in SPLITS]


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
def test_lengths_that_the_call_caches(rand):
    def program(wrap):
        fast = wrap(lambda x: x.values() * x._get_max_seqlen())
        for split in SPLITS * 2:
            yield fast(given := jagged(rand, split)), given.to_padded_tensor(0.0)

    as_eager(program, replays=0)


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
def test_sequences_are_taken_apart(rand):
    def program(wrap):
        fast = wrap(lambda x: [each.sum(0) for each in x.unbind()])
        yield [fast(jagged(rand, split)) for split in SPLITS * 2]

    as_eager(program, replays=None)


@replays(3)
def test_offsets_are_shared_with_the_state(wrap, rand):
    kept = jagged(rand, SPLITS[0])
    fast = wrap(lambda x: x + kept)
    for _ in range(6):
        given = torch.nested.nested_tensor_from_jagged(rand(9, 4), kept.offsets())
        yield (fast(given) * kept).values()


@falls_back("needs gradients")
def test_a_nested_argument_needs_gradients(wrap, rand):
    fast = wrap(lambda x: x.sin())
    for split in SPLITS:
        given = jagged(rand, split).detach().requires_grad_()
        fast(given).values().sum().backward()
        yield given.grad.values()


@pytest.mark.parametrize("ask", [torch.Tensor.size, torch.Tensor.stride, lambda x: x.size(1)])
def test_a_ragged_size_is_a_result(rand, ask):
    def program(wrap):
        fast = wrap(lambda x: (x * 2, ask(x)))
        for split in SPLITS:
            doubled, answer = fast(given := jagged(rand, split))
            yield doubled.values(), answer == ask(given)

    with pytest.warns(ug.UnigraphWarning, match="is a SymInt"):
        as_eager(program, replays=0)


@pytest.mark.parametrize("place", ["state", "argument", "new argument"])
def test_a_ragged_size_is_compared_with_an_arguments(rand, place):
    def program(wrap):
        first = jagged(rand, SPLITS[0])
        kept = first.shape
        if place == "state":
            fast = wrap(lambda x, _: x * (2 if x.shape == kept else 3))
        else:
            fast = wrap(lambda x, shape: x * (2 if x.shape == shape else 3))
        for at, split in enumerate(SPLITS * 3):
            given = jagged(rand, split) if at % 5 > 2 else first * 2
            shape = {"state": None, "argument": kept, "new argument": given.shape}[place]
            yield fast(given, shape).values()

    as_eager(program, replays=0, fallback="silent")


@pytest.mark.parametrize(
    "slots", ["gain", ("gain",), ("__gain",)], ids=["text", "tuple", "private"]
)
@pytest.mark.paths("native")
def test_an_argument_with_a_slot_that_flattening_leaves_out(rand, slots):
    name = "_Scaled__gain" if "__gain" in slots else "gain"

    class Scaled(Quantised):
        __slots__ = slots

        def plain(self):
            return super().plain() * getattr(self, name, 1.0)

        @staticmethod
        def __tensor_unflatten__(inner, format, shape, strides):
            return Scaled(inner["codes"], inner["scale"], format)

    def program(wrap):
        fast = wrap(lambda x: x + 1)
        for _ in range(4):
            setattr(given := quantised(rand, Scaled), name, 2.0)
            yield fast(given)

    with pytest.warns(ug.UnigraphWarning, match="attributes that a rebuilt one would lack"):
        as_eager(program, replays=0)
