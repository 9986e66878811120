"""Makes a configuration small, going by the names of its settings alone.

No one rule suits every architecture, since settings depend on each other in many ways. So there are several, from the
boldest down, and the first whose model runs on the CPU is used.
"""

import copy
import re
from typing import NamedTuple

VOCABULARY = 512
# Ordinary tokens lie below this, and special ones are moved to it and beyond.
FIRST_SPECIAL = 400

DEPTH = re.compile(r"(.*_)?(n_?layers?|layers|depth|num_blocks|num_hidden_layers)")
NOT_DEPTH = re.compile(r".*(feat_extract|shared|nextn|mtp|dense|window|mlp|conv|proj|head|pool|lstm).*")
STAGE_DEPTHS = re.compile(r"(.*_)?(depths|num_blocks|block_repeats|layers_per_stage|block_sizes)")
WIDTH = re.compile(
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim|projection_dim|proj_dim"
    r"|model_dim|lru_width|output_dim|projection_size|d_embed)|dim|width"
)
INNER = re.compile(
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|d_inner|mlp_dim|feedforward).*"
)
HEADS = re.compile(r"(.*_)?(attention_heads|num_heads|n_heads?)")
SHARED_HEADS = re.compile(r"(.*_)?(key_value_heads|kv_heads|kv_n_heads)")
HEAD_WIDTH = re.compile(r"head_dim|d_kv|d_head|rotary_dim|kv_channels|head_size")
EXPERTS = re.compile(r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num")
CHOSEN_EXPERTS = re.compile(r"(.*_)?(experts_per_tok|experts_per_token|moe_topk|moe_k|top_k_experts|moe_top_k)")
TOKEN = re.compile(r".*(token_ids?|token_index|_token|pad_index|padding_idx)")


class Rule(NamedTuple):
    depth: bool
    width: int | None
    """Of the model. Its heads keep their own width if this is 0, and everything does if it is None."""
    tables: bool
    """Vocabularies and images."""
    fills: bool = False
    """Gives values to settings that are None."""


RULES = [
    Rule(depth, width, tables)
    for depth, width in [(True, 64), (True, 0), (False, 64), (False, 0), (True, None), (False, None)]
    for tables in (True, False)
]
RULES[1:1] = [Rule(True, width, True, fills=True) for width in (64, 0)]
FILLS = {
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "pad_token_id": 1,
    "prediction_length": 4,
    "vocabulary_map": {"<image>": FIRST_SPECIAL - 1, "<|extra_200|>": FIRST_SPECIAL - 2},
}


def shrunken(settings, rule):
    """Takes and returns a configuration's dict."""
    settings = copy.deepcopy(settings)
    _shrink(settings, rule, special_tokens={})
    return settings


def _is_count(value):
    return type(value) is int and value > 0


def _named(settings, pattern):
    return [
        name
        for name, value in settings.items()
        if isinstance(name, str) and pattern.fullmatch(name) and _is_count(value)
    ]


def _cap(settings, pattern, most):
    settings.update({name: min(settings[name], most) for name in _named(settings, pattern)})


def _shrink(settings, rule, special_tokens):
    for value in settings.values():
        if isinstance(value, dict):
            _shrink(value, rule, special_tokens)
    if rule.depth:
        _shrink_depth(settings)
        settings.update({"depth_coefficient": 0.5} if "depth_coefficient" in settings else {})
    if rule.width is not None:
        _shrink_width(settings, rule.width)
    if rule.tables:
        _shrink_tables(settings, special_tokens)
    if rule.fills:
        _fill(settings)
    if rule.depth and "num_kv_shared_layers" in settings:
        settings["num_kv_shared_layers"] = 0
    # A hybrid's cache needs a layer of attention.
    if settings.get("attn_layer_indices", 0) is None:
        settings["attn_layer_indices"] = [1]
    if "mamba_expand" in settings and len(set(settings.get("layer_types") or ())) == 1:
        settings["layer_types"][-1] = "full_attention"
    _cap(settings, INNER, 128)
    _cap(settings, EXPERTS, 4)
    _cap(settings, CHOSEN_EXPERTS, 2)
    _cap(settings, re.compile("n_group|topk_group|first_k_dense_replace|num_dense_layers"), 1)
    _cap(settings, re.compile("(mamba_)?(chunk_size|d_state|state_size)|ssm_state_size"), 8)
    _cap(settings, re.compile(".*lora_rank"), 32)
    _cap(settings, re.compile("sliding_window"), 8)


def _fill(settings):
    values = dict(FILLS)
    if _is_count(heads := settings.get("num_attention_heads")) and _is_count(width := settings.get("hidden_size")):
        values |= {"head_dim": width // heads, "num_key_value_heads": heads}
        rope = settings.get("rope_parameters") or {}
        turned = int((settings.get("head_dim") or width // heads) * rope.get("partial_rotary_factor", 1)) // 2
        if re.search("vl|4v|image|ocr|omni|ga", settings.get("model_type", "")) and "rope_type" in rope:
            rope["mrope_section"] = [turned - 2 * (turned // 3), turned // 3, turned // 3]
    if _is_count(depth := settings.get("num_hidden_layers")):
        values["layer_types"] = ["full_attention"] * depth
    settings.update({name: value for name, value in values.items() if settings.get(name, 0) is None})


def _shrink_depth(settings):
    for name, depths in settings.items():
        if (
            isinstance(name, str)
            and STAGE_DEPTHS.fullmatch(name)
            and isinstance(depths, list)
            and all(map(_is_count, depths))
        ):
            settings[name] = [min(depth, 2) for depth in depths]
    if max(settings.get("out_indices") or [0]) > 2 and "depths" not in settings:
        return  # A backbone, whose later layers are read.
    for depth in {settings[name] for name in _named(settings, DEPTH) if not NOT_DEPTH.fullmatch(name)} - {1, 2}:
        per_layer = [
            name for name, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth
        ]
        kinds = [tuple(settings[name][i] for name in per_layer if "type" in name) for i in range(depth)]
        # One layer of each kind stays, and the last, of which some models demand a certain kind.
        kept = sorted({kinds.index(kind) for kind in kinds[: depth - 1]} | {depth - 1})
        if len(kept) > 2 and kinds[kept[-2]] == kinds[-1]:
            del kept[-2]
        settings.update({name: [settings[name][i] for i in kept] for name in per_layer})
        if overrides := settings.get("per_layer_config"):
            overrides = {int(index): value for index, value in overrides.items()}
            settings["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
        settings.update({name: len(kept) for name in _named(settings, DEPTH) if settings[name] == depth})


def _shrink_width(settings, width):
    widths, heads = _named(settings, WIDTH), _named(settings, HEADS)
    most_heads = max((settings[name] for name in heads), default=0)
    if width:
        _cap(settings, HEAD_WIDTH, width // 2)
        _cap(settings, WIDTH, width)
        _cap(settings, re.compile(".*num_(key|value)_heads"), 2)
    elif widths and heads:
        scale = settings[heads[0]]
        for name in widths:
            if settings[name] * 2 % scale == 0 and settings[name] >= 16 * scale:
                settings[name] = settings[name] * 2 // scale
    for name in _named(settings, SHARED_HEADS):
        settings[name] = 1 if settings[name] < most_heads else min(settings[name], 2)
    _cap(settings, HEADS, 2)
    if _is_count(settings.get("upsample_groups")):
        settings["upsample_groups"] = settings["hidden_size"]
    if width and {"expand", "head_dim", "num_heads", "hidden_size"} <= settings.keys():
        settings["num_heads"] = settings["hidden_size"] * settings["expand"] // settings["head_dim"]
    for name in ("mamba_d_head", "mamba_headdim"):
        if {name, "mamba_expand", "hidden_size"} <= settings.keys():
            settings[name] = settings["hidden_size"] * settings["mamba_expand"] // 2
            _cap(settings, re.compile("n_mamba_heads"), 2)
    _cap(settings, re.compile("(mamba_)?n_?groups"), 1)


def _shrink_tables(settings, special_tokens):
    def moved(token):
        if type(token) is not int or token < FIRST_SPECIAL:
            return token
        return special_tokens.setdefault(token, FIRST_SPECIAL + len(special_tokens))

    for name, value in settings.items():
        if isinstance(name, str) and TOKEN.fullmatch(name):
            settings[name] = list(map(moved, value)) if isinstance(value, list) else moved(value)
    _cap(settings, re.compile(".*vocab_size.*"), VOCABULARY)
    patch = settings.get("patch_size")
    if _is_count(patch) and _is_count(settings.get("image_size")):
        settings["image_size"] = min(settings["image_size"], max(4 * patch, 64 // patch * patch))
    _cap(settings, re.compile("num_queries"), 10)
