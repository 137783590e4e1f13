#!/bin/sh
# Prints "ok" or "not ok" for each case, and fails if any did.
status=0
check() {
  got=$(printf '%b' "$2" | sh stats.sh 2>&1)
  [ "$got" = "$3" ] && echo "ok $1" && return
  echo "not ok $1: expected '$3', got '$got'"
  status=1
}

check "one number" '7\n' "7 7 7"
check "an odd count" '3\n1\n2\n' "1 2 3"
check "an even count" '4\n1\n3\n2\n' "1 2.5 4"
check "numbers of several digits" '10\n9\n100\n' "9 10 100"
check "blank lines" '5\n\n3\n\n4\n' "3 4 5"
exit $status
