"""Generates the API reference from the docstrings, into build/reference: `python docs/build_reference.py`."""

import warnings
from pathlib import Path

from pdoc import doc, render

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "build" / "reference"
MODULE_NAMES = ("kanzoo", "kanzoo.science", "kanzoo.science.pde")


def select_members(class_doc):
    """Return the documented members that kanzoo defines. pdoc would omit those of a base class that is not public."""
    return [
        member
        for member in class_doc.members.values()
        if member.name == "__init__" or (member.taken_from[0].startswith("kanzoo") and member.docstring)
    ]


def write_page(name, html):
    path = OUTPUT_DIRECTORY / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, encoding="utf-8")


# pdoc cannot resolve some annotations of the attributes that models inherit from transformers.
warnings.filterwarnings("ignore", module="pdoc.doc_types")
render.configure(docformat="google", show_source=False, search=False)
modules = {name: doc.Module.from_name(name) for name in MODULE_NAMES}
for name, module in modules.items():
    for class_doc in module.classes:
        class_doc.own_members = select_members(class_doc)
    write_page(f"{name.replace('.', '/')}.html", render.html_module(module, modules))
write_page("index.html", render.html_index(modules))
