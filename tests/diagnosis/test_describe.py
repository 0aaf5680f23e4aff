"""Descriptions of frameworks' operators, and of graphs that unigraph did not make."""

import ctypes
import linecache

import pytest

import unigraph as ug


@pytest.mark.parametrize("way", ["debug mode", "graphed"])
def test_nodes_have_their_operator_and_line(torch_device, way):
    import torch

    def function(x):
        y = x.sin()
        return y * x.cos()

    x = torch.ones(8, device=torch_device)
    if way == "graphed":
        source = ug.graphed(function)
        source(x), source(x)
        assert source.stats().replays == 1
    else:
        (source := ug.CUDAGraph()).enable_debug_mode()
        with ug.graph(source):
            function(x)
        profile = source.profile()
        first, second, last = (node.time_us for node in profile.nodes)
        assert profile.profile.ideal_us == pytest.approx(max(first, second) + last)
    nodes = ug.describe(source).nodes
    assert [node.operator for node in nodes] == ["aten::sin", "aten::cos", "aten::mul.Tensor"]
    assert "x.sin()" in linecache.getline(nodes[0].file, nodes[0].line)


def test_a_llamas_counts_equal_the_drivers(choose):
    choose("torch")
    import torch
    import transformers
    from cuda.bindings import driver

    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=128, num_attention_heads=4)
    model, ids = transformers.LlamaForCausalLM(config).cuda(), torch.ones(1, 1).long().cuda()
    with torch.no_grad():
        model(ids, use_cache=False)
        with ug.graph(ug.CUDAGraph()) as ours:
            model(ids, use_cache=False)
        with torch.cuda.graph(theirs := torch.cuda.CUDAGraph(keep_graph=True)):
            model(ids, use_cache=False)
    for graph in (ours, theirs):
        handle, found = graph.raw_cuda_graph(), ug.describe(graph)
        counts = driver.cuGraphGetNodes(handle)[-1], driver.cuGraphGetEdges(handle)[-1]
        assert (len(found.nodes), len(found.edges)) == counts and counts[0] > 1000
        assert not any(node.name.startswith("_Z") for node in found.nodes)
        assert ug.describe(handle).edges == ug.describe(driver.CUgraph(handle)).edges == found.edges
    with torch.cuda.graph(unkept := torch.cuda.CUDAGraph()):
        ids + 1
    with pytest.raises(ug.GraphStateError, match="keep_graph=True"):
        ug.describe(unkept)


def test_every_kind_of_node_and_nested_graphs(choose):
    choose("cuda")
    from cuda.core import Device, LaunchConfig, Program, ProgramOptions
    from cuda.core.graph import GraphDefinition

    (device := Device()).set_current()
    source = 'extern "C" __global__ void idle() {}'
    kernel = Program(source, "c++", ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin")
    kernel, x, event = kernel.get_kernel("idle"), ug.zeros(64), device.create_event()
    inner, outer = GraphDefinition(), GraphDefinition()
    inner.memset(x.ptr, 0, 16).launch(LaunchConfig(grid=2, block=3), kernel)
    nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
    last = outer.embed(inner).memcpy(x.ptr, x.ptr + 32, 32).record(event).wait(event)
    block = last.callback(nothing).join().allocate(1024)
    choice = block.deallocate(block.dptr).if_else(outer.create_condition(1))
    choice.then.launch(LaunchConfig(grid=5, block=1), kernel).memset(x.ptr, 0, 4)
    choice.else_.while_loop(choice.else_.create_condition(0)).body.memset(x.ptr, 0, 8)
    found = ug.describe(outer)
    top = [
        "graph",
        "memcpy",
        "event_record",
        "wait_event",
        "host",
        "empty",
        "mem_alloc",
        "mem_free",
    ]
    assert [(node.kind, node.parent, node.body) for node in found.nodes] == [
        *((kind, None, None) for kind in (*top, "conditional")),
        *[("memset", 0, 0), ("kernel", 0, 0), ("kernel", 8, 0), ("memset", 8, 0)],
        *[("conditional", 8, 1), ("memset", 13, 0)],
    ]
    assert [node.nbytes for node in found.nodes if node.nbytes] == [32, 1024, 16, 4, 8]
    assert [found.nodes[at].name for at in (8, 11, 13)] == ["if", "idle", "while"]
    assert found.edges == (*((at, at + 1) for at in range(8)), (9, 10), (11, 12))

    builder = device.create_graph_builder().begin_building()
    ug.Kernel(source, "idle")(1, 1, stream=builder)
    assert [node.name for node in ug.describe(builder.end_building()).nodes] == ["idle"]
    with pytest.raises(TypeError, match="GraphBuilder"):
        ug.describe(builder.complete())


def test_a_cupy_graph_with_a_wide_join_and_a_memory_operation(choose):
    choose("cupy")
    import cupy
    from cuda.bindings import driver

    arrays, sides = (
        cupy.zeros((6, 8), "uint32"),
        [cupy.cuda.Stream(non_blocking=True) for _ in range(5)],
    )
    arrays[0] += 1
    with cupy.cuda.Stream(non_blocking=True) as main:
        main.begin_capture()
        start = main.record()
        for side, array in zip(sides, arrays, strict=False):
            side.wait_event(start)
            with side:
                array += 1
            main.wait_event(side.record())
        assert not driver.cuStreamWriteValue32(main.ptr, arrays[5].data.ptr, 1, 0)[0]
        graph = main.end_capture()
    found = ug.describe(graph)
    assert [node.kind for node in found.nodes] == ["kernel"] * 5 + ["batch_mem_op"]
    assert found.edges == tuple((at, 5) for at in range(5))


@pytest.mark.parametrize("source", [None, 0, True, 3.5, len])
def test_what_is_no_graph_is_refused(source):
    with pytest.raises((TypeError, ValueError), match="Pass a"):
        ug.describe(source)
