"""The ops, by family. Each primitive stands with its shape rule, its gradient and its function."""
