"""The classes that users hold, as thin facades over the packages below.

A facade's data is in a base class in `handles/`: `Handle`, `Mesh` or `NamedStream`. Lower folders
know only those bases. A `World` is given the facades' classes, so the objects that it creates are
the ones that users expect. Their parts are private attributes, which other packages read through
functions such as `ref_of`, `place_of` and `layout_of`.
"""
