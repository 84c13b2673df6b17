-- Stores ARGV[1] at KEYS[1] for ARGV[2] seconds, unless something is there. Returns what is there then.
local stored = redis.call('GET', KEYS[1])
if not stored then redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2]) end
return stored or ARGV[1]
