"""LevelDB's files, read and written without its C++ library.

The library's bindings have no wheels for most platforms. It also locks and rewrites a folder that
it opens, even to read, and finds records only by key. The layouts are those of its
doc/log_format.md, doc/table_format.md and db/version_edit.cc.
"""
