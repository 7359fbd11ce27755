"""One module per type of server, with its parameter mappings, detection and discovery.

To add a backend, write a module that defines a ProfileSpec, and list it in `registry.py`.
"""
