"""Tiny random models of images and sound, with real processors, and seeded inputs for them."""

import functools

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import causal

_WORDS = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<boi>", "<eoi>", "USER:", "BOT:"]
_WORDS += [*"a what is this shown here cat dog it".split(), *(f"w{i}" for i in range(46))]
_BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
_VISION = _BLOCKS | {"num_hidden_layers": 3, "image_size": 16, "patch_size": 4}
_TEXT = _BLOCKS | {
    "num_hidden_layers": 3,
    "vocab_size": 64,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_TEMPLATE = (
    "USER: {% for part in messages[0].content %}{{ part.text or '<image> ' }}{% endfor %} BOT:"
)


def picture(seed, size=(16, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def sound(seed, samples=8000):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, samples).astype(np.float32)


def _tokenizer(**extra):
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(_WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=words, extra_special_tokens={"image_token": "<image>"} | extra, **special
    )


def _vit():
    config = tf.ViTConfig(**_VISION, num_labels=5)
    return tf.ViTForImageClassification(config), tf.ViTImageProcessorPil(
        size={"height": 16, "width": 16}
    )


def _llava():
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**_VISION),
        text_config=tf.LlamaConfig(**_TEXT),
        image_token_index=4,
    )
    images = tf.CLIPImageProcessorPil(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
    )
    processor = tf.LlavaProcessor(
        images, _tokenizer(), 4, "default", _TEMPLATE, num_additional_image_tokens=1
    )
    return tf.LlavaForConditionalGeneration(config), processor


def _gemma3():
    """Its image's tokens see each other."""
    config = tf.Gemma3Config(
        text_config=_TEXT, vision_config=_VISION, mm_tokens_per_image=4, image_token_index=4,
        boi_token_index=5, eoi_token_index=6,
    )  # fmt: skip
    images = tf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>")
    return tf.Gemma3ForConditionalGeneration(config), tf.Gemma3Processor(
        images, tokenizer, image_seq_length=4
    )


def _whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = tf.WhisperConfig(
        **{f"{stack}_{name}": sizes[name] for stack in ("encoder", "decoder") for name in sizes},
        vocab_size=64, d_model=32, num_mel_bins=8, max_source_positions=50, max_target_positions=32,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )  # fmt: skip
    return tf.WhisperForConditionalGeneration(config), tf.WhisperFeatureExtractor(8, chunk_length=1)


def _qwen2_audio():
    tokenizer = _tokenizer(
        audio_token="<|AUDIO|>", audio_bos_token="<|audio_bos|>", audio_eos_token="<|audio_eos|>"
    )
    tower = {"model_type": "qwen2_audio_encoder", "num_mel_bins": 8, "max_source_positions": 100}
    tower |= {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
    config = tf.Qwen2AudioConfig(
        audio_config=tower | {"d_model": 32},
        text_config=_TEXT | {"model_type": "qwen2", "vocab_size": 72},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(8, chunk_length=2), tokenizer)
    return tf.Qwen2AudioForConditionalGeneration(config), processor


_BUILDERS = {f.__name__[1:]: f for f in (_vit, _llava, _gemma3, _whisper, _qwen2_audio)}


def build(family):
    """The model and its processor."""
    torch.manual_seed(0)
    hf, processor = _BUILDERS[family]()
    with torch.no_grad():
        for parameter in hf.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.2)
    return hf.eval(), processor


@functools.cache
def tiny(family):
    """Shared between tests, so never change it."""
    hf, processor = build(family)
    return causal.load(hf, processor=processor)
