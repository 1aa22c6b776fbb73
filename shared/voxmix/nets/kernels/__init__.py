"""Faster ways to compute what the layers define. Each gives the plain torch operation's result, up to rounding.

The layers keep their plain form beside the call to a kernel. Exports, the compiler and GPUs get the plain form.
"""
