package mobilize.android.internal.calls;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import mobilize.android.Chunk;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.bundle.CallFormat;

/** Finds the tool calls in a reply as it streams. It holds back text that may be a block of calls. */
public final class Finder implements Consumer<Chunk> {
    private final CallFormat format;
    private final Map<String, Object> schemas = new LinkedHashMap<>();
    private final String thoughtStart;
    private final String thoughtEnd;
    private final Consumer<Chunk> next;
    private final StringBuilder held = new StringBuilder();
    /** The length of {@link #held} when it was last found to be an unfinished block. */
    private int read;
    /** The format's block is the whole reply, and this reply has turned out to be text. */
    private boolean isAnswer;
    /** The last chunk was a thought inside a block. */
    private boolean quoting;

    public Finder(CallFormat format, List<?> tools, String thoughtStart, String thoughtEnd, Consumer<Chunk> next) {
        this.format = format;
        this.thoughtStart = thoughtStart;
        this.thoughtEnd = thoughtEnd;
        this.next = next;
        for (Object tool : tools) {
            Object function = Json.at(tool, "function");
            schemas.put(Json.text(Json.at(function, "name")), Json.map(Json.at(function, "parameters")));
        }
    }

    /**
     * The runtime takes the markers of a thought for one even inside a call's argument, and strips them. As a
     * workaround, a thought that arrives inside a block becomes text again, with its markers.
     */
    @Override
    public void accept(Chunk chunk) {
        boolean thinks = chunk.kind == Chunk.Kind.THOUGHT;
        if (thinks && !quoting) {
            passWhatIsCertain(false);
            if (read == 0 || held.chars().allMatch(Cursor::isSpace)) {
                passText(held.length());
                next.accept(chunk);
                return;
            }
        }
        held.append(thinks == quoting ? "" : quoting ? thoughtEnd : thoughtStart).append(chunk.text);
        quoting = thinks;
        if (held.length() >= read * Shared.BLOCK_GROWTH) { // Reading a block at each chunk would take square time.
            passWhatIsCertain(false);
        }
    }

    /** Call it at the end of the reply, and after an error, so that no text is lost. */
    public void finish() {
        passWhatIsCertain(true);
        passText(held.length());
    }

    private void passWhatIsCertain(boolean whole) {
        String opening = format.opening();
        read = 0;
        while (held.length() > 0 && !isAnswer && held.indexOf(opening) >= 0) {
            passText(held.indexOf(opening));
            CallReader reader = new CallReader(held.toString(), whole, format, schemas);
            try {
                reader.block().forEach(next);
                held.delete(0, reader.place);
            } catch (Cursor.Unfinished e) {
                read = held.length();
                return;
            } catch (Cursor.Mismatch e) {
                isAnswer = opening.isEmpty();
                passText(Math.max(reader.place, opening.length())); // with any call that is quoted in the bad block
            }
        }
        int begun = Math.min(opening.length(), held.length());
        while (!opening.startsWith(held.substring(held.length() - begun))) {
            begun--;
        }
        passText(held.length() - begun);
    }

    private void passText(int length) {
        if (length > 0) {
            next.accept(new Chunk(Chunk.Kind.TEXT, held.substring(0, length)));
            held.delete(0, length);
        }
    }
}
