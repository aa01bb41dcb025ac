"""These tasks train the suite's own models from scratch, on the corpus or on Fashion-MNIST."""

import torch

from . import corpus
from .cnn import Cnn, load_images
from .gpt import Gpt, MixtureOfExperts
from .inputs import Inputs
from .recipe import Task, sequences


def on_corpus(model: Gpt, inputs: Inputs) -> Task:
    text = corpus.load(inputs.corpus)
    train, held_out = (torch.from_numpy(part.astype("int16")) for part in (text.train, text.held_out))
    return Task(model, sequences(train, held_out, model.context, inputs))


def gpt(inputs: Inputs) -> Task:
    return on_corpus(Gpt(corpus.VOCABULARY), inputs)


def experts(inputs: Inputs) -> Task:
    return on_corpus(MixtureOfExperts(corpus.VOCABULARY), inputs)


def cnn(inputs: Inputs) -> Task:
    return Task(Cnn(), load_images(inputs.images, inputs.device))
