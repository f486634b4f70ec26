"""IDM, domain-specific batch norm and the memory loss in an ordinary torchvision training loop.

The two domains are scikit-learn's digits and their negatives. Both are labelled here;
clustering_loop.py shows where a real target's labels come from.
"""

import torch
import torchvision
from sklearn.datasets import load_digits
from torch import nn

import cdkernels


class Network(nn.Module):
    def __init__(self, classes):
        super().__init__()
        resnet = torchvision.models.resnet18()
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu)
        self.idm = cdkernels.IDM(64)
        self.body = nn.Sequential(resnet.layer1, resnet.layer2, resnet.avgpool, nn.Flatten())
        self.classifier = nn.Linear(128, classes)

    def forward(self, x):
        if not self.training:
            return self.classifier(self.body(self.stem(x)))
        x, lam = self.idm(self.stem(x))  # [source; target] becomes [source; target; mixed]
        features = self.body(x)
        return self.classifier(features), features, lam


torch.manual_seed(0)
digits = load_digits()
source = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1)
target, ids = 1 - source, torch.tensor(digits.target)

network = Network(20)
cdkernels.convert_dsbn_idm(network, ["body"])  # the layers after IDM get a third branch
optimizer = torch.optim.Adam(network.parameters(), 1e-3)
memory, memory_loss = cdkernels.XBM(512, 128), cdkernels.TripletLossXBM(margin=0.3)
bridge_prob, bridge_feat = cdkernels.BridgeProbLoss(20, groups=1), cdkernels.BridgeFeatLoss()

for _ in range(200):
    s, t = torch.randint(1500, (2, 32))
    labels = torch.cat([ids[s], ids[t] + 10])
    logits, features, lam = network(torch.cat([source[s], target[t]]))
    real_loss, mixed_loss = bridge_prob(logits, labels, lam[:, 0].detach())
    memory.enqueue_dequeue(features[:64], labels)
    loss = 0.3 * real_loss + 0.7 * mixed_loss + 0.1 * bridge_feat(*features.chunk(3), lam)
    loss = loss + cdkernels.DivLoss()(lam) + 0.1 * memory_loss(features[:64], labels, *memory.get())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

cdkernels.convert_bn_idm(network)  # back to torch's own BatchNorm, with the target's statistics
accuracy = (network.eval()(target[1500:])[:, 10:].argmax(1) == ids[1500:]).float().mean()
print(f"target accuracy {accuracy:.3f}")
