"""The keys of a `config.json` that no family reads: passed over, named in a notice, or refused."""

import functools
import re
import sys
from typing import Any

from ...common.errors import InputError

_BOOKKEEPING = (
    r"_.*|.*_version|.*_token_(ids?|index)|(torch_)?dtype|architectures|model_type|name_or_path|tokenizer_class"
    r"|id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params|is_llama_config|return_dict"
    r"|output_(attentions|hidden_states|scores|past|router_logits)|unsloth.*|transformers\.js_config"
    r"|sbert_.*|sentence_transformers|padding_(side|idx)|n_special|predict_special_tokens|directionality"
    r"|n_ctx|n_positions|(model_)?max_(seq_|sequence_)?len(gth)?|seq_length|tokenizer_(padding_side|model_max_length)"
)
_GENERATION = (
    r"do_sample|temperature|top_[kp]|(typical|min)_p|.*_penalty|.*_cutoff|min_length|(min|max)_new_tokens|prefix"
    r"|num_(beams|beam_groups|return_sequences)|early_stopping|.*no_repeat_ngram_size|bad_words_ids"
    r"|.*suppress_tokens|remove_invalid_values|return_dict_in_generate"
)
_WAYS_TO_COMPUTE = (
    r"use_cache|cache_implementation|(attn|experts)_implementation|(use_)?flash_att(n|ention)(_?2)?|pretraining_tp"
    r"|gradient_checkpointing(_kwargs)?|chunk_size_feed_forward|reorder_and_upcast_attn|torchscript|use_bfloat16"
    r"|tf_legacy_loss|base_model_[tpe]p_plan|keys_to_ignore_at_inference|ignore_keys_at_rope_validation"
)
# A run sets its own regularisers, and no model here has these heads.
_OF_OTHER_TRAINING = (
    r".*dropout.*|.*_pdrop|initializer_range|router_aux_loss_coef|summary_.*|pooler_.*|encoder_stride"
)
_HARMLESS = re.compile("|".join([_BOOKKEEPING, _GENERATION, _WAYS_TO_COMPUTE, _OF_OTHER_TRAINING]))
# Transformers ignores a key that it doesn't know, but one that speaks of these was written for other code.
_MATHEMATICAL = re.compile(
    r"att(n|ention)|rope|rotary|alibi|position|norm|scal(e|ing|ar)|multipl|factor|bias|window|sliding|expert|moe|rout"
    r"|layer|head|embed|emb_|hidden|residual|logit|cap|clip|clamp|quant|compress|spars|prun|decoder|encoder|causal"
    r"|mlp|ffn|qk|kv|gat(e|ing)|activation|[a-z]+lu\b|mup|lora|adapter|parallel|shar(e|ing)|mask|_config$"
    r"|^(use|no|tie|enable|disable|apply|add)_|(^|_)(act|dim|eps|size|width|depth|rank|alpha|beta|theta)(_|$)",
    re.IGNORECASE,
)


def check_other_keys(unread: dict[str, Any], where: str) -> None:
    stated = [
        key
        for key, value in unread.items()
        if value not in (None, False, {}, []) and not _HARMLESS.fullmatch(key)
    ]
    if key := next(filter(_MATHEMATICAL.search, stated), None):
        raise InputError(
            f"{where}: {key}={unread[key]!r:.80} is not implemented. Choose a model without it, "
            "or take it out of config.json if it changes nothing that the model computes."
        )
    if stated:
        _say_once(f"{where}: these keys of config.json are ignored, as in Transformers: {', '.join(stated)}.")


@functools.cache
def _say_once(notice: str) -> None:
    print(notice, file=sys.stderr)
