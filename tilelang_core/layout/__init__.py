"""Layouts: which thread, register or shared-memory offset holds each element of a tile."""
