"""Reads a drawn graph back as text."""

import base64
import gzip
import json
import xml.etree.ElementTree as ET


def scene_elements(picture):
    root = ET.fromstring(picture._repr_svg_())
    if "data-packed" not in root.attrib:
        return [root]
    drawn, _ = json.loads(gzip.decompress(base64.b64decode(root.get("data-packed"))))
    return [ET.fromstring(markup) for _, _, markup, _ in drawn]


def scenes(picture):
    """For each scene, the lines of text in each of its boxes."""
    return [
        [
            ["".join(text.itertext()) for text in item.iterfind("{*}text")]
            for item in scene.iterfind(".//{*}g")
            if "xg-item" in item.get("class", "")
        ]
        for scene in scene_elements(picture)
    ]


def titles(picture):
    """The first line of each box in the first scene."""
    return sorted(box[0] for box in scenes(picture)[0])


def captions(picture):
    """The captions of the open boxes in the first scene, with "x" for the multiplication sign."""
    texts = scene_elements(picture)[0].iterfind(".//{*}text")
    found = [text.text for text in texts if "xg-caption" in text.get("class")]
    return [text.replace(" \N{MULTIPLICATION SIGN}", "x") for text in found]
