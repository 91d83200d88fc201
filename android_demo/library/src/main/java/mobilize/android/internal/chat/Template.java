package mobilize.android.internal.chat;

import static mobilize.android.internal.base.Json.listOf;
import static mobilize.android.internal.base.Json.object;

import java.math.BigDecimal;
import java.math.BigInteger;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.bundle.Vocabulary;
import mobilize.android.internal.runtime.Engine;
import mobilize.android.internal.runtime.Refused;

/** From messages to the text that the model is fed. The runtime renders the bundle's template. */
final class Template {
    /** Stands in for a NUL, at which the runtime's C string would end the prompt. */
    private static final String NUL = marker("nul");
    /** A workaround: the runtime rounds long numbers. It gets stand-ins that count up from here. */
    private static final long LONG_NUMBERS = 7_350_193_846_201_000_000L;
    private static final Map<String, Object> QUESTION = object("role", "user", "content", "Hi");

    /** Whether the space that a reply begins with is put there again when it is rendered as an earlier turn. */
    final boolean spacesReplies;

    private final Engine engine;
    private final String source;
    /** Null if the template keeps control tokens text by itself, or has none. */
    private final ControlTokens controls;

    Template(Engine engine, Vocabulary vocabulary) {
        this.engine = engine;
        String own = engine.bundle.template;
        // Export's template hides all thoughts, for an app whose prompt can only grow. Here each is rendered anew.
        String changed = (takesTexts(own) ? Shared.AS_TEXTS + own : own).replace(Shared.HIDES_THOUGHTS, "false");
        source = changed.equals(own) ? "" : changed;
        String frame = tryRender(listOf(QUESTION), listOf(), null);
        String ends = engine.startText + String.join("", engine.stopTexts.values());
        boolean guards = engine.bundle.textMark().isEmpty() && !frame.equals("Hi");
        controls = guards ? new ControlTokens(engine.bundle, vocabulary, frame + ends) : null;
        var reply = object("role", "assistant", "content", marker("a"));
        boolean spaces = tryRender(listOf(QUESTION, reply, QUESTION), listOf(), null).contains(" " + marker("a"));
        boolean comeWithout = Json.isTrue(engine.bundle.manifest.get("leading_space"));
        spacesReplies = !comeWithout && ((spaces && !frame.endsWith(" ")) || engine.addsSpace);
    }

    /** Other tools copy a checkpoint's template, which may only take texts. */
    private boolean takesTexts(String own) {
        var question = object("role", "user", "content", marker("q"));
        try {
            return !own.isEmpty() && engine.bundle.manifest.isEmpty()
                    && engine.render(listOf(question), listOf(), null, Shared.AS_TEXTS + own).contains(marker("q"));
        } catch (Refused e) {
            return false;
        }
    }

    Prompt prompt(List<Map<String, Object>> messages, List<?> tools, Boolean think) {
        List<Object> plain = new ArrayList<>();
        for (Map<String, Object> message : messages) {
            plain.add(controls == null ? joined(message) : controls.inMessage(joined(message)));
        }
        return new Prompt(engine, render(plain, controls == null ? tools : controls.inTools(tools), think));
    }

    private Map<String, Object> joined(Map<String, Object> message) {
        if (!(message.get("content") instanceof List<?> parts)
                || !parts.stream().allMatch(part -> "text".equals(Json.at(part, "type")))) {
            return message;
        }
        String separator = (String) engine.bundle.manifest.getOrDefault("part_separator", "\n");
        var texts = parts.stream().map(part -> String.valueOf(Json.at(part, "text")));
        return Json.with(message, "content", texts.collect(Collectors.joining(separator)));
    }

    private String render(List<?> messages, List<?> tools, Boolean think) {
        Map<String, Long> standIns = new LinkedHashMap<>();
        List<Object> both = Json.list(Json.mapped(listOf(tools, messages), value -> {
            if (value instanceof BigInteger || (value instanceof Double && isLong(Json.exact(value)))) {
                return standIns.computeIfAbsent(Json.write(value), text -> LONG_NUMBERS + standIns.size());
            }
            return value instanceof String text ? text.replace("\0", NUL) : value;
        }));
        String text = engine.render(Json.list(both.get(1)), Json.list(both.get(0)), think, source).replace(NUL, "\0");
        for (Map.Entry<String, Long> number : standIns.entrySet()) {
            text = text.replace(number.getValue().toString(), number.getKey());
        }
        return text;
    }

    /** Empty if the template refuses the messages. */
    private String tryRender(List<?> messages, List<?> tools, Boolean think) {
        try {
            return render(messages, tools, think);
        } catch (Refused e) {
            return "";
        }
    }

    /** Whether the runtime may round a number: parsing it takes more than one exact multiplication or division. */
    private static boolean isLong(BigDecimal number) {
        return number.precision() > 15 || Math.abs(number.scale()) > 22;
    }

    /** Refuses tools, calls or roles that the template would silently leave out, by rendering markers for them. */
    void requireShown(List<Map<String, Object>> messages, List<Map<String, Object>> tools, Boolean think) {
        Map<String, String> kinds = new LinkedHashMap<>();
        List<Object> marked = new ArrayList<>();
        for (Map<String, Object> message : messages) {
            String marker = marker(marked.size());
            List<Object> calls = Json.list(message.get("tool_calls"));
            Object role = message.get("role");
            if (!calls.isEmpty()) {
                kinds.put(marker, "a tool call");
            } else if (!role.equals("user") && !role.equals("assistant")) {
                boolean late = role.equals("system") && !marked.isEmpty();
                kinds.put(marker, "a message with the role `" + role + "`" + (late ? " after the first" : ""));
            }
            marked.add(calls.isEmpty()
                    ? Json.with(message, "content", marker)
                    : Json.with(message, "tool_calls", named(calls.get(0), marker)));
        }
        if (!tools.isEmpty()) {
            kinds.put(marker("t"), "tools");
        }
        List<Object> offered = tools.isEmpty() ? listOf() : named(tools.get(0), marker("t"));
        String prompt = kinds.isEmpty() ? "" : tryRender(marked, offered, think); // If that fails, the chat says why.
        kinds.forEach((marker, kind) -> {
            if (!prompt.isEmpty() && !prompt.contains(marker)) {
                throw new IllegalArgumentException("The model's chat template has no place for " + kind + ", so the "
                        + "model would never see that. Leave it out, or export with a --chat-template that has one.");
            }
        });
    }

    /** A list of one tool or call, under another name. */
    private static List<Object> named(Object owner, String name) {
        var function = Json.with(Json.map(Json.at(owner, "function")), "name", name);
        return listOf(Json.with(Json.map(owner), "function", function));
    }

    /** Drops the fewest whole turns that leave a prompt of {@code most} tokens. System messages and the last stay. */
    List<Map<String, Object>> withoutOldest(
            List<Map<String, Object>> messages, List<?> tools, Boolean think, int most) {
        int[] starts = IntStream.range(0, messages.size())
                .filter(i -> messages.get(i).get("role").equals("user"))
                .skip(1)
                .toArray();
        int low = 0;
        for (int high = starts.length - 1; low < high; ) {
            int middle = (low + high) / 2;
            if (prompt(since(messages, starts[middle]), tools, think).tokens.size() <= most) {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        return starts.length == 0 ? messages : since(messages, starts[low]);
    }

    private static List<Map<String, Object>> since(List<Map<String, Object>> messages, int start) {
        List<Map<String, Object>> kept = new ArrayList<>(messages.subList(0, start));
        kept.removeIf(message -> !listOf("system", "developer").contains(message.get("role")));
        kept.addAll(messages.subList(start, messages.size()));
        return kept;
    }

    /** Stands in for a text. Templates leave it alone. */
    private static String marker(Object name) {
        return "mobilizemarker" + name + "x";
    }
}
