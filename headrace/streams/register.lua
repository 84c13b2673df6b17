-- Stores the registry ARGV[2] with the revision ARGV[1] in the hash KEYS[1], unless that has this revision or a
-- later one. Either way it lasts ARGV[3] s more. Returns the revision that is stored then.
local stored = redis.call('HGET', KEYS[1], 'revision') or '0'
if tonumber(stored) < tonumber(ARGV[1]) then
  redis.call('HSET', KEYS[1], 'revision', ARGV[1], 'registry', ARGV[2])
  stored = ARGV[1]
end
redis.call('EXPIRE', KEYS[1], ARGV[3])
return stored
