"""What becomes of `final/` once the workers are gone: a merged model, and an upload."""
