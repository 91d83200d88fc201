package mobilize.android.internal.chat;

import java.util.Collections;
import java.util.List;
import mobilize.android.internal.constraints.Constraint;

/** What is asked of one reply. ReplyOptions describes each field, and null leaves one to the chat or the bundle. */
public final class Request implements Cloneable {
    public Boolean think;
    public Integer budget;
    /** 0 is no limit. */
    public int maxTokens;
    public Constraint constraint;
    public List<String> stops = Collections.emptyList();
    public Double repetitionPenalty;
    public Double presencePenalty;
    public Double frequencyPenalty;

    public Request copy() {
        try {
            return (Request) clone();
        } catch (CloneNotSupportedException e) {
            throw new AssertionError(e);
        }
    }
}
