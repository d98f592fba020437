# The quick part of .ci/run, with the tools that `scripts/setup dev` installs.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: import-contract
        name: import contract
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
