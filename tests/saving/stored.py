"""The files that stand for those that users hold. `python -m tests.saving.stored` writes the present version's.

Once a version is released, its files never change.
"""

from pathlib import Path

import jax.numpy as jnp

import kernax as kx
from kernax.saving.file import VERSION
from tests.saving import basic, wider

SETS = {"": basic, "_wider": wider}


def path(version, suffix=""):
    return Path(__file__).with_name(f"version_{version}{suffix}.safetensors")


if __name__ == "__main__":
    for suffix, objects in SETS.items():
        kx.save(objects.fitted(), file := path(VERSION, suffix))
        answers = {name: objects.answers(model) for name, model in kx.load(file).items()}
        # The models are loaded anew, so that what is computed on demand is left to the reader.
        kx.save({"models": kx.load(file), "answers": answers, "others": basic.others()}, file, custom=jnp.sin)
