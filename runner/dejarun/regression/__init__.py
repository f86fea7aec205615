"""Replay suites: did our code change behaviour?"""
