#!/bin/bash
mkdir -p /app && echo 42 > /app/answer.txt
