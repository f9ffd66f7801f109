"""A tiny detector that reads text, whose right answers are known."""

from dataclasses import replace

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer, models, pre_tokenizers

from boxwright.manifest import CANDIDATES, Prompting
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import HEAD, GraphBuilder
from boxwright_tools.building.sources.hub_prompted import add_scoring
from tests.support.graphs import blob_detector, parse_graph

MOST_PROMPTS, MOST_TOKENS = 6, 4
_VECTORS = {
    "<pad>": (0, 0, 0, 0),
    "<unknown>": (0, 0, 0, 1),
    "a": (0, 0, 0, 0),
    **dict.fromkeys(["red", "tomato", "红色"], (1, 0, 0, 0)),
    **dict.fromkeys(["green", "leaf"], (0, 1, 0, 0)),
    **dict.fromkeys(["blue", "sky"], (0, 0, 1, 0)),
}


def word_score(lead):
    """Of a blob whose colour leads the others by this much, for a prompt that names its colour."""
    return 1 / (1 + np.exp(-6 * (lead / 255 - 0.5)))


def word_detector(recipe=None, labels=(), serving=None):
    """`blob_detector`, whose blobs answer to the words of their colours. Other words match nothing."""
    blobs = blob_detector(recipe, serving=serving)
    (graph,), recipe = blobs.graphs.values(), blobs.manifest.detector.recipe
    trial = tuple(labels) or ("red",)
    prompting = Prompting(
        template="a {}",
        most_prompts=MOST_PROMPTS,
        vector_size=4,
        score_threshold=0.12,
        iou_threshold=0.3,
        trial_prompts=trial,
    )
    _give_vectors(graph, np.array([recipe.width, recipe.height] * 2, np.float32))
    add_scoring(graph, recipe, prompting)
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(_VECTORS)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    files = {
        prompting.tokenizer: tokenizer.to_str().encode(),
        prompting.encoder: _text_encoder().SerializeToString(),
        prompting.trial_vectors: np.array([_VECTORS[word] for word in trial], np.float32).tobytes(),
    }
    model = structs.replace(blobs.manifest.detector, labels=tuple(labels), prompting=prompting)
    return replace(blobs, manifest=structs.replace(blobs.manifest, model=model), files=files)


def _give_vectors(graph, sides):
    surgery.rename(graph, {CANDIDATES: "blobs"})
    head = GraphBuilder(graph, HEAD)
    near, far, score = (head.slice("blobs", 2, *columns) for columns in ((0, 2), (2, 4), (4, 5)))
    zeros = head.op("Mul", score, 0.0)
    head.op("Add", zeros, np.eye(3, 4, dtype=np.float32), output="box_vectors")
    head.op("Sub", score, 1.5, output="shifts")
    head.op("Add", zeros, 6.0, output="scales")
    centres = head.op("Mul", head.op("Add", near, far), 0.5)
    head.op("Div", head.concat([centres, head.op("Sub", far, near)], 2), sides, output="boxes")
    surgery.replace_all(graph.graph.output, [surgery.declare("box_vectors", "float32", (3, 4))])


def _text_encoder():
    return parse_graph(
        f"""words (int64[batch,{MOST_TOKENS + 1}] input_ids) => (float[batch,4] vectors) {{
            each = Gather(table, input_ids)
            total = ReduceSum<keepdims=0>(each, token_axis)
            vectors = LpNormalization(total)
        }}""",
        table=np.array(list(_VECTORS.values()), np.float32),
        token_axis=np.array([1]),
    )
