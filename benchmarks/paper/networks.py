"""The paper's four model families."""

from torch import Tensor, nn

from benchmarks.models import mlp
from benchmarks.paper.loading import PADDING, Data

FAMILIES = ("mlp", "cnn", "resnet18", "rnn")


class TextRNN(nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, 100, PADDING)
        self.rnn = nn.RNN(100, 256)
        self.head = nn.Linear(256, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = (tokens != PADDING).sum(1).cpu()
        embedded = self.embedding(tokens[:, : lengths.max()])
        packed = nn.utils.rnn.pack_padded_sequence(embedded, lengths, True, enforce_sorted=False)
        return self.head(self.rnn(packed)[1][0])


class ResNet18(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
        config = ResNetConfig(num_channels=channels, num_labels=classes, **sizes)
        self.inner = ResNetForImageClassification(config)

    def forward(self, images: Tensor) -> Tensor:
        return self.inner(images).logits


def network(family: str, data: Data) -> nn.Module:
    classes = int(data.labels.max()) + 1
    if data.is_text != (family == "rnn"):
        raise ValueError("text needs --model rnn, and images need mlp, cnn or resnet18")
    if family == "rnn":
        return TextRNN(int(data.inputs.max()) + 1, classes)
    channels, height, width = data.inputs.shape[1:]
    if family == "mlp":
        return mlp(channels * height * width, 128, classes)
    if family == "resnet18":
        return ResNet18(channels, classes)
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, mlp(64 * (height // 4) * (width // 4), 512, classes))
