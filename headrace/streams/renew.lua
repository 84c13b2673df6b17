-- Gives open streams the TTL ARGV[1] again. KEYS: state, log and ids of each stream.
for k = 1, #KEYS, 3 do
  if redis.call('HEXISTS', KEYS[k], 'done') == 0 then
    for i = k, k + 2 do redis.call('EXPIRE', KEYS[i], ARGV[1]) end
  end
end
