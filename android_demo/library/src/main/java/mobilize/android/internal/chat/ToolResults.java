package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.SortedMap;
import java.util.TreeMap;
import mobilize.android.internal.base.Json;

/** What the tools that a chat runs by itself have returned for its latest reply. No call of theirs stays unanswered. */
final class ToolResults {
    private static final String UNFINISHED = "Error: the chat went on before this call had a result.";

    /** By the place of the call in the reply. */
    final SortedMap<Integer, Map<String, Object>> known = new TreeMap<>();

    /** The messages that are to follow a history: a result for each of its last calls, in order, and then the rest. */
    List<Map<String, Object>> before(
            List<Map<String, Object>> added, List<Map<String, Object>> history, Set<String> ownTools) {
        List<Object> calls = Json.listed(history.isEmpty() ? null : history.get(history.size() - 1).get("tool_calls"));
        int given = 0;
        while (given < added.size() && added.get(given).get("role").equals("tool")) {
            given++;
        }
        if (given >= calls.size()) {
            return added;
        }
        List<Map<String, Object>> all = new ArrayList<>();
        int taken = 0;
        for (int i = 0; i < calls.size(); i++) {
            String name = Json.text(Json.at(calls.get(i), "function", "name"));
            if (ownTools.contains(name)) {
                all.add(known.getOrDefault(i, Json.object("role", "tool", "name", name, "content", UNFINISHED)));
            } else if (taken < given) {
                all.add(added.get(taken++));
            }
        }
        if (!all.isEmpty() && taken < added.size() && added.get(taken).get("role").equals("user")) {
            all.add(Json.object("role", "assistant", "content", "")); // Some templates insist that the two take turns.
        }
        all.addAll(added.subList(taken, added.size()));
        return all;
    }
}
