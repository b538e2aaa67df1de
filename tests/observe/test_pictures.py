import functools
import html
import itertools
import random
import re
from xml.etree import ElementTree

import networkx as nx
import pydot
import pytest

import dagserve as ds
from dagserve.observe.pictures.layout import lay_out
from tests.core.support import add, chain, double, increment, same
from tests.observe.support import AWKWARD, ESCAPED, UNPRINTABLE, Doubler, Page, hints, texts


@pytest.fixture
def diamond():
    left, right, join = ds.op(increment), ds.op(double, replicas=2), ds.op(add)
    return ds.pipeline(lambda x: {"sum": join(left(x["a"]), right(x["b"]))}, name="diamond")


def test_edges_run_through_indexing_and_packing(diamond):
    graph = diamond.to_networkx()
    assert set(graph.edges) == {
        ("x", "increment"),
        ("x", "double"),
        ("increment", "add"),
        ("double", "add"),
        ("add", "result"),
    }
    assert graph.nodes["double"]["details"] == ["replicas=2"]
    assert graph.nodes["add"]["step"](1, 2) == 3


def test_a_step_displays_as_svg_and_html(diamond):
    bundle = diamond._repr_mimebundle_()
    assert texts(bundle["image/svg+xml"]) == ["x", "increment", "double", "replicas=2", "add", "result"]
    assert set(texts(diamond.to_svg())) <= set(Page(bundle["text/html"]).texts)


def test_shares_appear_after_traffic(diamond):
    assert "of the time" not in diamond.to_svg()
    diamond({"a": 1, "b": 2})
    shares = nx.get_node_attributes(diamond.to_networkx(), "share")
    assert shares.keys() == {"increment", "double", "add"} and sum(shares.values()) == pytest.approx(1)
    assert sum(text.endswith("of the time") for text in texts(diamond.to_svg())) == 3


def test_a_step_at_two_nodes_is_drawn_twice_and_says_that_the_share_is_joint():
    step = ds.op(increment)
    twice = chain(step, step)
    twice(0)
    assert list(twice.to_networkx()) == ["x", "increment", "increment_2", "result"]
    assert texts(twice.to_svg()).count("2 nodes together:") == 2


def test_branches_and_nested_pipelines_are_drawn_inside_their_node():
    route = ds.switch({"a": chain(increment, double)}, default=ds.fallback(ds.op(same).options(timeout=2), double))
    trial = ds.Experiment({"old": increment, "new": ds.shadow(double, same)}, weights={"old": 3, "new": 1})
    step = ds.pipeline(lambda key, x: trial(key, ds.each(same)(route(key, x))))

    assert list(step.to_networkx().nodes["switch"]["graph"].nodes["chain"]["graph"].edges) == [
        ("x", "increment"),
        ("increment", "double"),
        ("double", "result"),
    ]
    roles = {"if 'a'", "otherwise", "if that fails", "timeout=2", "each", "'old': 75% of keys", "on the side"}
    assert roles <= set(texts(step.to_svg()))
    assert step.to_dot().count("subgraph cluster_") == step.to_mermaid().count("subgraph ") == 6


def test_a_graph_shows_its_own_names_and_their_steps():
    graph = ds.Graph(["x"])
    graph.add("bigger", ds.op(increment), "x")
    assert texts(graph.compile("bigger").to_svg()) == ["x", "bigger", "increment", "result"]


def test_a_model_shows_its_inputs_and_outputs():
    model = ds.Model("weights", backend=Doubler, batch=ds.Batch(4, wait=0.5))
    graph = model.to_networkx()
    assert list(nx.topological_sort(graph)) == ["x", "weights", "y"]
    assert {"float32 (None, 2)", "batch=4 wait=0.5", "backend=Doubler"} <= set(texts(model.to_svg()))


def test_a_model_that_does_not_load_says_why(tmp_path):
    assert "missing.onnx" in " ".join(hints(ds.Model(tmp_path / "missing.onnx").to_svg()))


def test_drawing_a_pipeline_loads_no_model():
    loads = []
    step = chain(ds.Model("weights", backend=loads.append))
    assert "weights" in texts(step.to_svg()) and not loads


def test_devices_and_versions_are_shown_and_a_key_is_not():
    model = ds.Model("sealed", version=3, key=ds.generate_key(), cache=8)
    graph = chain(model, ds.op(same, device=["cuda:0", "cuda:1"])).to_networkx()
    assert graph.nodes["sealed"]["details"] == ["cache=8", "version=3"]
    assert graph.nodes["same"]["details"] == ["device=cuda:0,cuda:1"]


def test_a_pipeline_that_calls_itself_is_drawn_once():
    @ds.pipeline
    def loop(x):
        return loop(x)

    assert "not opened here" in texts(loop.to_svg())


def test_reuse_at_every_level_does_not_explode():
    step = ds.op(same)
    for _ in range(30):
        step = chain(step, step)
    assert step.to_mermaid().count("subgraph") < 600


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pydot")
@pytest.mark.parametrize("name", [*AWKWARD, UNPRINTABLE], ids=ascii)
def test_names_stay_text(name):
    inner = ds.op(same, name=name)
    nested = ds.pipeline(lambda x: inner(x), name=name)
    step = ds.pipeline(lambda x: nested(x), name=name)
    shown = ESCAPED if name == UNPRINTABLE else name

    assert texts(step.to_svg()).count(shown) == 2
    page = Page(step._repr_mimebundle_()["text/html"])
    assert shown in page.texts and page.tags == {"div", "svg", "g", "title", "rect", "text", "path", "polygon"}

    [dot] = pydot.graph_from_dot_data(step.to_dot())
    [cluster] = dot.get_subgraphs()
    label = cluster.get_node("n_1_1")[0].get_label()
    assert html.unescape(re.sub(r"\\(.)", r"\1", label[1:-1])) == shown

    [label] = re.findall(r'^ +n_1_1\("([\w =,.#;]*)"\)$', step.to_mermaid(), re.M)
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label.replace("#8203;", "")) == shown
    assert "#36;#36;" not in label and "#92;n" not in label


def test_a_long_name_is_cut_and_kept_as_a_hint():
    svg = ds.op(same, name="long" * 50).to_svg()
    assert texts(svg)[0].endswith("…") and hints(svg) == ["long" * 50]


def test_a_wide_graph_runs_sideways():
    branches = [ds.op(same, name=f"branch {index}") for index in range(100)]
    svg = ElementTree.fromstring(ds.pipeline(lambda x: [branch(x) for branch in branches]).to_svg())
    assert int(svg.get("width")) < 900


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 5), (2, 30), (3, 100), (4, 400)])
def test_no_nodes_overlap_and_no_edge_crosses_a_node(seed, count):
    chance = random.Random(seed)
    sizes = {str(node): (chance.uniform(30, 200), chance.uniform(20, 90)) for node in range(count)}
    edges = {(str(chance.randrange(max(n - 12, 0), n)), str(n)) for n in range(1, count) for _ in range(n % 3)}
    layout = lay_out(sizes, sorted(edges))
    boxes = {node: (x, y, x + sizes[node][0], y + sizes[node][1]) for node, (x, y) in layout.corners.items()}

    def meet(a, b):
        return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]

    assert all(min(box) > -1e-6 and box[2] < layout.size[0] + 1e-6 for box in boxes.values())
    assert not any(meet(*pair) for pair in itertools.combinations(boxes.values(), 2))
    assert layout.routes.keys() == edges
    for (source, target), route in layout.routes.items():
        assert boxes[source][3] < boxes[target][1]
        for (x, top), (next_x, bottom) in itertools.pairwise(route):
            stretch = min(x, next_x), top + 1e-6, max(x, next_x), bottom - 1e-6
            assert not any(meet(stretch, box) for box in boxes.values())


def test_long_edges_from_one_node_are_drawn_as_one_line():
    def drawn(count):
        step = ds.op(max)
        return ds.pipeline(lambda x: functools.reduce(lambda value, _: step(value, x), range(count), x)).to_svg()

    assert len(drawn(300)) < 12 * len(drawn(30))
