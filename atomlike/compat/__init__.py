"""Reads the flags and keywords of vLLM, SGLang and ATOM, for `atomlike serve`, `LLM` and recipes.

table.py       Every such setting, and what becomes of it. docs/migrating.md is written from it.
kv_table.py    The table's rows for P/D transfers and KV tiers.
kv_rewrites.py The calculations of those rows, such as a tier's size.
connectors.py  Splits --kv-transfer-config into a P/D connector and KV tiers.
rules.py       The types of the table's rows.
absent.py      The features for which a setting is refused.
rewrites.py    The few translations that need a calculation.
translate.py   Applies the table to some settings.
"""
