"""`forebay serve`: one warehouse behind several doors. Each door is an adapter over a `Service`."""
