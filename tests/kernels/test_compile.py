from functools import partial

import pytest
import torch
from torch.testing import assert_close

from ablations import kernels
from ablations.kernels.selection import Causality, random_tiles, select_tiles
from ablations.kernels.selectors import minmax, oracle, recent
from ablations.kernels.tiling import cached_tiling
from tests.kernels.cases import CASES
from tests.kernels.layouts import draw_inputs
from tests.kernels.test_ltm import with_gradient

TINY = {"grid": (2, 3, 2), "tile": (1, 2, 2), "topk": 2, "chunk": 1}


def nearest(queries, keys):
    return -(queries.means[..., None, :] - keys.means[:, :, None]).square().sum(4) + keys.frames / 9


@pytest.fixture
def one_graph():
    """Compile a function as one graph. A second compilation is an error."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    ("change", "autocast"),
    [
        ({"teacher_forcing": True}, True),
        ({"select": f"{__name__}.nearest", "tile": (1, 1, 2), "backend": "reference"}, False),
    ],
)
def test_ltm_attention_is_one_graph_that_gives_the_eager_result(one_graph, change, autocast):
    def layer(q, k, v):
        return kernels.ltm_attention(q, k, v, **TINY | change, global_kv=(k[:, :, :3], v[:, :, :3]))

    compiled = one_graph(layer)
    first = draw_inputs(0, TINY["grid"], 1 + change.get("teacher_forcing", 0))
    for inputs in first, first.flip(3):
        with torch.autocast("cpu", enabled=autocast):
            assert_close(with_gradient(compiled, inputs), with_gradient(layer, inputs))


def test_the_other_selectors_compile(one_graph):
    tiling = cached_tiling(TINY["grid"], TINY["tile"], 1, torch.device("cpu"))

    def choose(q, k):
        queries, keys = tiling.summarise(q), tiling.summarise(k)
        causality = Causality(keys, chunk=1, teacher_forcing=False, tiles_in_chunk=2)
        lists = [select_tiles(queries, keys, 2, selector, causality) for selector in (minmax, recent)]
        return *lists, select_tiles(queries, keys, 2, oracle)

    compiled, first = one_graph(choose), draw_inputs(0, TINY["grid"])[:2]
    for inputs in first, first.flip(3):
        assert_close(compiled(*map(tiling.tile, inputs)), choose(*map(tiling.tile, inputs)))


def test_one_dynamic_graph_serves_grids_of_several_depths(one_graph):
    def layer(q, k, v):
        return kernels.ltm_attention(q, k, v, grid=(q.shape[2] // 6, 3, 2), tile=(2, 2, 2), topk=2)

    compiled = one_graph(layer)
    for frames in 5, 7, 8:
        inputs = [x.clone() for x in draw_inputs(0, (frames, 3, 2))]
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 2)
        assert_close(compiled(*inputs), layer(*inputs))


def test_a_compiled_selector_may_not_return_nan(one_graph):
    layer = partial(kernels.ltm_attention, **TINY | {"chunk": None}, select=lambda _, keys: keys.frames / 0)
    with pytest.raises(RuntimeError, match="returned NaN"):
        one_graph(layer)(*draw_inputs(0, TINY["grid"]))


def test_compiled_block_sparse_attention_still_checks_its_lists(one_graph):
    (q, k, v, _), indices, sizes = CASES["uneven_tiles"].build(torch.float32)
    compiled = one_graph(kernels.block_sparse_attention)
    assert_close(compiled(q, k, v, indices, sizes), kernels.block_sparse_attention(q, k, v, indices, sizes))
    with pytest.raises(RuntimeError, match="twice in one list"):
        compiled(q, k, v, indices * 0, sizes)


def test_the_operator_agrees_with_its_fake():
    (q, k, v, d_output), *tables = CASES["uneven_tiles"].build(torch.bfloat16)
    operators, checks = torch.ops.attn_arms, ("test_schema", "test_faketensor")
    torch.library.opcheck(operators.gathered, (q, k, v, *tables), test_utils=checks)
    given = d_output, *operators.gathered(q, k, v, *tables), [q, k, v, *tables]
    torch.library.opcheck(operators.gathered_backward, given, test_utils=checks)


def test_random_tiles_compile_with_the_default_generator(one_graph):
    draw = one_graph(lambda: random_tiles((1, 2, 9, 9), 3, None, torch.device("cpu")))
    assert not torch.equal(draw(), draw())


@pytest.mark.parametrize(("select", "tokens", "sink"), [("mean", 14, True), (nearest, 10, False)])
def test_causal_attention_is_one_graph_that_gives_the_eager_result(one_graph, select, tokens, sink):
    def layer(q, k, v):
        settings = {"causal": True, "tile": 4, "topk": 2 + sink, "sink": sink, "select": select}
        return kernels.ltm_attention(q, k[:, :1], v[:, :1], **settings)

    compiled, inputs = one_graph(layer), draw_inputs(0, (tokens,))
    for one in inputs, inputs.flip(3):
        with torch.autocast("cpu"):
            assert_close(with_gradient(compiled, one), with_gradient(layer, one))
