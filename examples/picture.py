"""Draw the graph of one neuron and its loss, as the README shows it."""

import argparse

import xpgrad as xg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="an .svg or .html file to write")
path = parser.parse_args().path

x = xg.tensor([2.0, -1.0])
w = xg.tensor([0.5, 0.25], requires_grad=True)
b = xg.tensor(-0.25, requires_grad=True)
with xg.viz.record():
    y = xg.tanh(xg.sum(w * x) + b)
    loss = y**2
    loss.backward()
xg.viz.graph(loss).save(path)
