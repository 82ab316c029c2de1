"""Functions that work on any model: conversion, distillation, grid refitting, hooks, FLOP counts and ONNX export."""
