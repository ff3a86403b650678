"""Events as sealed streams in the store: runs, sessions, catalogues, relations and keys."""
