"""The file in which LiteRT-LM takes an adapter, which edge-lm reads too."""

import converters
import edge
from edge.bundle.adapter_file import AdapterFile
from tests.fuzz.damage import damaged
from tests.support.checkpoints import save_llama
from tests.support.lora import save_adapter


def prepare(folder):
    base = save_llama(folder / "base", num_hidden_layers=1)
    save_adapter(base, folder / "peft", target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    bundle = converters.convert(base, folder / "base.litertlm", lora_rank=4, context=64)
    data = converters.convert_adapter(bundle, folder / "peft", folder / "sample.tflite").read_bytes()

    def attempt(random):
        (path := folder / "damaged.tflite").write_bytes(damaged(data, random, [range(2000), range(20_000)]))
        AdapterFile(path)
        with edge.Engine(bundle, threads=1) as engine:
            engine.session(lora=path).generate([5, 6, 7], max_tokens=2)

    return attempt
