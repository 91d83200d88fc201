package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.Vocabulary;

/**
 * Keeps the control tokens in a message ordinary text, so that a user or a tool can't forge a turn. It puts an
 * invisible space inside each. A bundle from mobilize doesn't need this, because its own template does better.
 */
final class ControlTokens {
    private final Set<String> every = new TreeSet<>();
    /** Those that frame a turn. Only these are broken in system messages and replies, where thoughts and calls go. */
    private final Set<String> framing = new TreeSet<>();

    /** {@code frame} is the prompt of a chat without tools, followed by the start and stop tokens. */
    ControlTokens(Bundle bundle, Vocabulary vocabulary, String frame) {
        List<String> markers = new ArrayList<>();
        bundle.channels.forEach(channel -> markers.addAll(Json.listOf(channel.start, channel.end)));
        markers.forEach(marker -> every.add(marker.trim()));
        for (Object token : vocabulary.added) {
            // A token that isn't special may be a word or an HTML tag, so it must have a control token's form.
            String text = Json.text(Json.at(token, "content"));
            boolean isTag = text.matches("<\\S.*>|\\[/?[A-Z_]+\\]") && (bundle.template + frame).contains(text);
            if (Json.isTrue(Json.at(token, "special")) || text.startsWith("<|") || isTag) {
                every.add(text);
            }
        }
        every.removeIf(text -> text.codePoints().count() < 2 || text.matches("[\\p{L}\\p{N}_\\s]*"));
        framing.addAll(every);
        framing.removeIf(text -> !frame.contains(text) || markers.stream().anyMatch(each -> each.contains(text)));
    }

    List<Object> inTools(List<?> tools) {
        return Json.list(broken(tools, every));
    }

    Map<String, Object> inMessage(Map<String, Object> message) {
        boolean fromApp = Json.listOf("system", "developer", "assistant").contains(message.get("role"));
        Map<String, Object> fields = Json.object();
        message.forEach((key, value) -> {
            boolean ownWords = fromApp && Json.listOf("content", "channels", "reasoning_content").contains(key);
            fields.put(key, broken(value, ownWords ? framing : every));
        });
        return fields;
    }

    private static Object broken(Object value, Set<String> tokens) {
        return Json.mapped(value, each -> {
            if (!(each instanceof String)) {
                return each;
            }
            String text = (String) each;
            for (String token : tokens) {
                String first = Text.of(token.codePointAt(0));
                String parted = first + Shared.NO_WIDTH + token.substring(first.length());
                text = text.replace(token, parted).replace(token, parted); // Twice, for one that overlaps itself.
            }
            return text;
        });
    }
}
