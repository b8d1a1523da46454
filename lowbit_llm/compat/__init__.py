"""The names of BigDL-LLM and ipex-llm. docs/migration.md has the table.

The modules in `bigdl/` are imported as `lowbit_llm.transformers`, `lowbit_llm.optimize` and so on.
"""
