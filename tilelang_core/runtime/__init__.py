"""Compiling on demand, caching, binding arguments and launching. Private: `tilelang_core` exports what is public.

`launch` never imports TVM, so that a compiled kernel can run in a process that does not have it.
"""
