"""Small encoders with random weights, and sentence-transformers' files for them."""

import json
import shutil
import string
import subprocess

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]  # RoBERTa and MPNet count positions from the padding's id, 1
WORDS = ["the", "a", "of", "is", "in", "cat", "dog", "paris", "france", "capital", "query", "sat", "##ing", "##ed"]
CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
VOCABULARY = list(dict.fromkeys([*SPECIALS, *WORDS, *CHARACTERS, *(f"##{c}" for c in CHARACTERS[:36])]))
SIZES = dict(vocab_size=len(VOCABULARY), hidden_size=64, num_attention_heads=2, intermediate_size=96)
SIZES |= dict(num_hidden_layers=3, max_position_embeddings=258)


def wordpiece(post_processor=processors.BertProcessing):
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = post_processor(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def write_modules(folder, pooling=None, modules=("Transformer", "Pooling", "Normalize"), **files):
    """Each other keyword is the name of a JSON file, and gives its contents."""
    rows = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{i}_{name}" if i else ""}
        for i, name in enumerate(modules)
    ]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    files |= {"modules": rows, "1_Pooling/config": pooling or {"pooling_mode_mean_tokens": True}}
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def synthesize(program, folder, cross_encoder=False):
    """A BERT that `gesso synth` writes, for tests that need no torch. It embeds, or else it reranks."""
    config = SIZES | {"model_type": "bert"}
    if cross_encoder:
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    source = folder.with_name(f"{folder.name}-source")
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    subprocess.run([program, "synth", source / "config.json", "--output", folder], check=True, capture_output=True)
    shutil.rmtree(source)
    wordpiece().save(str(folder / "tokenizer.json"))
    return folder if cross_encoder else write_modules(folder)
