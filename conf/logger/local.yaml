name: local  # metrics.jsonl and curves.png, which every run writes
