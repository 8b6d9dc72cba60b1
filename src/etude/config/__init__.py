"""Typed settings, composed from params.yaml and conf/."""
