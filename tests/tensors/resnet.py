"""ResNet-18 with timm's pretrained weights, without torchvision, which needs a CUDA build."""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3)
        self.downsample = nn.Sequential(*convolution(inputs, outputs, 1, 2)) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.downsample(x) if self.downsample else x
        return self.relu(y)


def pretrained():
    model = nn.Sequential()
    model.conv1, model.bn1 = convolution(3, 64, 7, 2)
    model.relu, model.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for stage, width in enumerate([64, 128, 256, 512], 1):
        blocks = Residual(max(width // 2, 64), width), Residual(width, width)
        model.add_module(f"layer{stage}", nn.Sequential(*blocks))
    model.average, model.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model.fc = nn.Linear(512, 1000)
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(load_file(weights))
    return model.eval()
