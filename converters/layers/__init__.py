"""The layers of a transformer, as functions from tensors to tensors.

A layer takes a `ConstantPool`, which turns weights into graph constants, then its spec, and then its inputs.

In the shapes, T is the number of tokens, S the cache's length, D the model's width, H and G the numbers of query and
key-value heads, and d a head's size. No layer stores T or S, so that the runtime can resize both.
Only a scan stores T, in the signatures that are never resized.

Ops are written to the file in the order in which they are made, so reordering statements here changes a bundle's bytes.
"""
