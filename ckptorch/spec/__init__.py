"""Job files. Importing this package stays cheap: only `load` and its helpers need YAML."""
