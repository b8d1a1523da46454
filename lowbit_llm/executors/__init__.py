"""Runs lists of ops on devices other than the CPU, and lists that cross from one to another."""
