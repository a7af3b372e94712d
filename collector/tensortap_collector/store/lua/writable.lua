#!lua
-- Redis refuses a script with this shebang whenever it would refuse a write. PING still answers.

return counter('bytes')
